"""The functions of `burnish.linalg`, by family."""
