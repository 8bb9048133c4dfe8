"""Tests of the loader, and of the functions that prepare data."""
