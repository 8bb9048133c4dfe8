"""Tests of `nn.Module`, whatever its layers."""
