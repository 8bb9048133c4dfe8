"""One file for each family of models: its config, its modules, and its names in checkpoints."""
