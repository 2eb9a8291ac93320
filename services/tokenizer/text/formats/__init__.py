"""How each model family writes its thinking and its tool calls."""
