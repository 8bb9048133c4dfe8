"""Tests of vmap, the loops, checkpoint, custom_vjp and the Jacobians."""
