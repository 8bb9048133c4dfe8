"""The fast paths of the CPU's kernels, each on inputs that are known to take it."""
