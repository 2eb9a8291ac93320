"""One file for each family of models: what its config.json means, in terms of blocks. None imports torch."""
