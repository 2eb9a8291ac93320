"""Between text and tokens: chat templates, the vocabulary, and detokenizing."""
