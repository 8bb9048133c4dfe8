"""What `explain` says of a compiled function, as data."""

import re
from typing import NamedTuple

import burnish as bn

_LAUNCH = re.compile(r"^ +\d+\. (.*?): (.*) -> (.*)$", re.MULTILINE)
_OPERAND = re.compile(r"(\w+) (\w+)\(([\d, ]*)\)")


class Operand(NamedTuple):
    place: str
    dtype: str
    shape: tuple


class Launch(NamedTuple):
    name: str
    reads: list
    writes: list

    @property
    def kind(self):
        """The name without the steps, such as `matmul+bias+fused`."""
        return self.name.partition("[")[0]


def _operands(text):
    return [
        Operand(place, dtype, tuple(map(int, re.findall(r"\d+", shape))))
        for place, dtype, shape in _OPERAND.findall(text)
    ]


class Plan:
    def __init__(self, function, *arguments):
        self.text = bn.jit(function).explain(*arguments)
        self.launches = [
            Launch(name, _operands(reads), _operands(writes))
            for name, reads, writes in _LAUNCH.findall(self.text)
        ]
        self.kinds = [launch.kind for launch in self.launches]
        self.bytes = int(re.search(r"memory: (\d+) bytes", self.text)[1])
        self.in_place = int(re.search(r"(\d+) updated in place", self.text)[1])

    def __repr__(self):
        return self.text
