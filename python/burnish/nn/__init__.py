"""Modules and layers, with PyTorch's arguments, weight names and layouts."""

from burnish.nn import functional
from burnish.nn._layers import Conv2d, Dropout, Flatten, Linear, MaxPool2d, ReLU
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter
from burnish.nn._sequential import Sequential

__all__ = [
    "Conv2d",
    "Dropout",
    "Flatten",
    "Linear",
    "MaxPool2d",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "functional",
]
