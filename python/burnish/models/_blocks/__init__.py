"""The parts that several families are built from."""
