"""Measuring and checking an installation: `profile`, `benchmark`, `summary`, `smoke_test`."""
