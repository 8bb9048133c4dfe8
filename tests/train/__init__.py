"""`bn.train`: the loop, metrics, callbacks and checkpoints."""
