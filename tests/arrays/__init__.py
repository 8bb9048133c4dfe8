"""What the op table cannot hold of tensors and of the array functions."""
