"""Tests of the optimizers, their schedules, clipping and `autocast`."""
