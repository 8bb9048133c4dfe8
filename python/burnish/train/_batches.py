"""From what users pass as data to a model's arguments and a target."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from burnish import _core, random, tree
from burnish._base._devices import use_device
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError, error_context
from burnish.data._arrays import as_array, is_dataset
from burnish.data._frames import from_arrow, is_frame, is_series, refuse_misaligned
from burnish.data._loader import Loader
from burnish.data._sources import Columns, Samples, source_of
from burnish.nn._module import Module
from burnish.train._tables import Tables, map_arrays
from burnish.train._team import ALONE

_ELEMENTS_AT_ONCE = 2**22


class Batches:
    """One set of data, as batches for one model. `name` is the argument that it was passed as.

    A batch comes out of the loader as it is. `pair` and `inputs` then take it apart inside the
    compiled step, where that costs nothing.
    """

    team = ALONE

    def __init__(
        self, op: str, name: str, data: Any, model: Module, tables: Tables, **options: Any
    ) -> None:
        self.op, self.name = op, name
        learns = (op, name) == ("fit", "data")
        self._encoded = partial(tables.encoded, name, has_target=op != "predict", learns=learns)
        self._spare = random.Generator()
        # Is called with the next batch of another library's loader, and then forgotten.
        self.on_next: Callable[[Any], None] | None = None
        parameters = list(model.parameters().values())
        self.device = parameters[0].device if parameters else _core.default_device()
        dtypes = {p.dtype for p in parameters if p.dtype.kind == "f"}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else None
        self._double = _core.float64 if self._dtype == _core.float64 else _core.float32

        # Where each of the loader's arrays belongs, if the data nests them.
        self._nesting: Any = None
        # Which of them are frames whose integers, as inputs, are quantities and not indices.
        self._quantities: set[int] = set()
        data = from_arrow(data)
        if isinstance(data, tuple | Mapping) or is_frame(data):
            given: list[Any] = []
            arrays: list[Any] = []
            self._nesting = _numbered(data, given)
            refuse_misaligned(op, {f"{name}[{i}]": item for i, item in enumerate(given)})
            _numbered(self._encoded(data), arrays)
            data = tuple(arrays)
            if tables.has_quantities:
                self._quantities = {i for i, array in enumerate(given) if is_frame(array)}
        elif is_series(data):
            data = self._encoded(data)
        self.iterable: Iterable[Any] = data
        if is_dataset(data):
            with error_context(op, "" if name in ("data", "x") else f"in {name}, "):
                self.iterable = Loader(data, **options)
        elif not isinstance(data, Iterable) or isinstance(data, str | bytes):
            got = type(data).__name__
            raise TypeError(f"{op}: {name} must be arrays, a dataset or a loader, got {got}")
        # Only Burnish's own loader can say where it is within an epoch.
        self.loader = self.iterable if isinstance(self.iterable, Loader) else None
        self.source: Columns | Samples | None = None if self.loader is None else self.loader._source
        if isinstance(data, Loader) and data._tables is not None:
            whole, collate_fn = data._tables
            self.source = source_of(
                self._encoded(whole, collated=collate_fn is not None), collate_fn
            )
        if isinstance(self.source, Samples) and not self.source.collate_fn:
            read = partial(tables.sample, name, has_target=op != "predict", learns=learns)
            self.source = Samples(self.source.dataset, None, read)
        self.count = self._count()
        if self.count == 0:
            raise self._empty()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Inside, batches arrive on the model's device, and float64 is kept if the model has it."""
        with use_device(self.device), ExitStack() as stack:
            if self.loader is not None and self.source is not None:
                stack.enter_context(self.loader._reading(self.source, self._double))
            yield

    @contextmanager
    def forked_rng(self) -> Iterator[None]:
        """Inside, this thread draws from a copy of `bn.random`, so the stream itself stays put."""
        self._spare.set_state(random.get_state())
        with random._using(self._spare):
            yield

    def epoch(self) -> Generator[Any, None, None]:
        """Begin a pass, or carry on with the one whose state the loader was given."""
        if self.loader is None:
            return self._foreign()
        return cast(Generator[Any, None, None], iter(self.loader))

    def sample(self, *, last: bool = False) -> Any:
        """Return a batch of the size of the loader's first or last, and leave no trace of it."""
        assert self.loader is not None and self.source is not None
        rows, size = self.loader._examples, self.loader.batch_size
        chosen = range((rows - 1) % size + 1 if last else min(rows, size))
        own = range(len(self.loader._own(chosen))) or chosen[:2]
        with self.forked_rng():
            return self.source.batch(own, self._double, self.loader._device)

    def rows_in(self, batch: Any) -> int:
        """Return the rows of the step that has just been given `batch`."""
        return count_rows(batch)

    def maker(self) -> object:
        """Return the user's dataset or loader, if code of theirs makes the batches."""
        if self.loader is None:
            return self.iterable
        return self.source.dataset if isinstance(self.source, Samples) else None

    def arrays(self) -> list[npt.NDArray[Any] | Tensor]:
        """Return the whole arrays that batches are cut from, if there are any."""
        return self.source.arrays if isinstance(self.source, Columns) else []

    def targets(self) -> npt.NDArray[Any] | None:
        """Return all the targets, if they are one array."""
        arrays = self.arrays()
        nested = isinstance(self._nesting, tuple) and not isinstance(self._nesting[-1], int)
        if len(arrays) < 2 or nested or arrays[-1].dtype.name == "bfloat16":
            return None
        return np.asarray(arrays[-1])

    def pair(self, batch: Any) -> tuple[Any, Any]:
        """Return a batch's inputs, for `call`, and its target."""
        plain, batch = self._nested(batch, set()), self._nested(batch, self._quantities)
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            got = "one array" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"
            raise ArgumentError(
                self.op,
                f"expected {self.name} to give inputs and a target, got {got}"
                f"{' of 1' * isinstance(batch, tuple | list)}; pass a tuple (x, y), or a dataset "
                "or loader of such tuples",
            )
        inputs = batch[0] if len(batch) == 2 else tuple(batch[:-1])
        return self._placed(inputs, self._dtype), self._placed(plain[-1], None)

    def inputs(self, batch: Any) -> Any:
        """Return all of a batch as inputs, for `call`."""
        return self._placed(self._nested(batch, self._quantities), self._dtype)

    def _nested(self, batch: Any, as_floats: set[int]) -> Any:
        if self._nesting is None:
            return batch
        arrays = [x.astype(self._double) if i in as_floats else x for i, x in enumerate(batch)]
        return tree.map(arrays.__getitem__, self._nesting)

    def _placed(self, part: Any, dtype: _core.DType | None) -> Any:
        def place(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            return _core.asarray(
                leaf, dtype if leaf.dtype.kind == "f" else None, device=self.device
            )

        return tree.map(place, part)

    def _count(self) -> int | None:
        try:
            return len(self.iterable) if isinstance(self.iterable, Sized) else None
        except TypeError:
            # PyTorch's loader has `__len__` even over a dataset that has none.
            return None

    def _converted(self, batch: Any) -> Any:
        def convert(leaf: object) -> object:
            if not hasattr(leaf, "__array__"):
                return leaf
            array = as_array(self.op, f"a batch of {self.name}", leaf)
            return _core.asarray(array, self._double if array.dtype.name == "float64" else None)

        if (notify := self.on_next) is not None:
            self.on_next = None
            notify(batch)
        return tree.map(convert, self._encoded(batch))

    def _foreign(self) -> Generator[Any, None, None]:
        is_empty = True
        for batch in self.iterable:
            is_empty = False
            yield self._converted(batch)
        if is_empty:
            raise self._empty()

    def _empty(self) -> ShapeError:
        hint = "; with drop_last, it needs as many rows as batch_size" * (self.loader is not None)
        return ShapeError(self.op, f"expected at least one batch, but {self.name} is empty{hint}")


def _numbered(data: object, arrays: list[Any]) -> Any:
    """Move the arrays in tuples and dicts into `arrays`, and leave their positions there."""

    def position(slot: str, what: str, array: object) -> int:
        arrays.append(array)
        return len(arrays) - 1

    return map_arrays("", "", data, position)


def call(model: Module, inputs: Any) -> Any:
    """Call the model with the items of a tuple, the keywords of a dict, or one argument."""
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (tuple, list) else model(inputs)


def count_rows(batch: Any) -> int:
    """Return the length of the first tensor in a batch that has one."""
    return next((len(x) for x in tree.leaves(batch) if isinstance(x, Tensor) and x.ndim), 1)


def first_where(
    array: npt.NDArray[Any] | Tensor, test: Callable[[npt.NDArray[Any]], Any]
) -> tuple[int, ...] | None:
    """Return the first place at which `test` holds, in an array that may be larger than memory."""
    rows = max(_ELEMENTS_AT_ONCE * len(array) // max(array.size, 1), 1)
    for start in range(0, len(array), rows):
        if (found := test(np.asarray(array[start : start + rows]))).any():
            row, *rest = map(int, np.unravel_index(found.argmax(), found.shape))
            return start + row, *rest
    return None
