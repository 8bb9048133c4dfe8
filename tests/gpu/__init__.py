"""What is particular to GPUs. The tests of operations, in `ops`, run on them too."""
