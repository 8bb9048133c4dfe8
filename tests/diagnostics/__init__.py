"""`profile`, `benchmark`, `summary`, the smoke test and their commands."""
