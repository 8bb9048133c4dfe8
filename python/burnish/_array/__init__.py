"""The array functions that are arranged in Python from the core's, a family to a module."""
