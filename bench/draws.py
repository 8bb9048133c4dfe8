"""Drawing sizes from a seed."""

import random


class Draw(random.Random):
    """Everything goes through `random()`, the one method that Python keeps stable for a seed.

    A size is drawn within a factor of `spread` of the original, evenly in its logarithm.
    """

    def __init__(self, seed: str, spread: float = 2) -> None:
        super().__init__(seed)
        self._spread = spread

    def among(self, *options: int) -> int:
        return options[int(self.random() * len(options))]

    def size(self, original: float) -> int:
        return max(1, round(original * self._spread ** (2 * self.random() - 1)))

    def sizes(self, *originals: float) -> tuple[int, ...]:
        return tuple(map(self.size, originals))

    def width(self, original: int) -> int:
        """Half are multiples of 8, as people choose them. Libraries have other paths for those."""
        size = self.size(original)
        return max(8, 8 * round(size / 8)) if self.random() < 0.5 else size

    def widths(self, *originals: int) -> tuple[int, ...]:
        return tuple(map(self.width, originals))

    def heads(self, width: int) -> tuple[int, int]:
        """Return a number of attention heads and their size, which make about `width`."""
        size = self.among(32, 40, 48, 64)
        return max(2, self.size(width / size)), size
