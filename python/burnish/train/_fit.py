"""`fit`: checking its arguments, and putting its parts together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from burnish import _core, random
from burnish._base import _arguments, _devices
from burnish._errors import ArgumentError, TraceError, error_context
from burnish._io._paths import PathLike, as_path
from burnish.nn._modes import Mode
from burnish.nn._module import Module, require_module
from burnish.nn._parameter import Parameter
from burnish.optim._optimizer import Optimizer
from burnish.optim._selection import is_trainable, refuse_new_parameters
from burnish.train import _callbacks, _metrics, _team
from burnish.train._batches import Batches
from burnish.train._callbacks import Callback, Run
from burnish.train._checkpoint import Checkpoint
from burnish.train._history import History
from burnish.train._inference import Evaluation, Metrics
from burnish.train._loop import Loop
from burnish.train._losses import Function, Loss
from burnish.train._progress import Progress
from burnish.train._scores import Scores
from burnish.train._setup import Setup
from burnish.train._step import Settings, Step
from burnish.train._store import Store
from burnish.train._tables import Tables
from burnish.train._targets import Reading

if TYPE_CHECKING:
    from burnish._core import _DTypeLike

__all__ = ["fit"]

_OP = "fit"


def fit(
    model: Module,
    data: Any,
    *,
    loss: str | Function,
    optimizer: Optimizer,
    epochs: int,
    batch_size: int = 32,
    shuffle: bool = True,
    validation: Any = None,
    metrics: Metrics = (),
    callbacks: Iterable[Callback | Callable[[Run, dict[str, float]], object]] = (),
    accumulate: int = 1,
    clip_norm: float | None = None,
    clip_value: float | None = None,
    autocast: _DTypeLike | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    seed: int | None = None,
    compile: bool = True,
    verbose: bool = True,
    resume: Literal["same", "changed"] = "same",
    class_axis: int | None = None,
    threshold: float | None = None,
) -> History:
    """Train `model` with a compiled step, and return the numbers of each epoch.

    `data` and `validation` are each a tuple `(x, y)` of arrays or frames, a dataset or a loader.
    `loss` and each metric are a name, or a function of `(output, target)` that gives a batch's
    mean. An update takes the mean gradient of `accumulate` batches. With `autocast=bn.float16` the
    loss is scaled. `seed` fixes the shuffling and dropout, and leaves `bn.random` as it was.

    The model keeps the columns and categories of frames, and labels that are text, as its `schema`.
    Later tables are read by those. `class_axis` says where the output's classes are, if its shape
    does not. For metrics, an output above `threshold` is a yes.

    `checkpoint` is a folder. It is written after each epoch, on Ctrl-C and SIGTERM, and each
    `checkpoint_every` steps or else ten minutes. If it holds this run, that is resumed, and
    `epochs` includes its epochs. One with other data, another loss or other settings raises
    `FormatError`, unless `resume` is `"changed"`. A loss that is not finite raises `Diverged`.

    After `bn.distributed.init`, every rank makes this call with the same data, and trains on its
    own part of it. `batch_size` is then for each rank.

    >>> x = np.linspace(-1, 1, 64).reshape(-1, 1)
    >>> model = nn.Linear(1, 1)
    >>> options = dict(loss="mse", optimizer=optim.SGD(model, lr=0.5), epochs=20, verbose=False)
    >>> history = bn.train.fit(model, (x, 3 * x), **options)
    >>> round(model.weight.item(), 2), history["loss"][-1] < 1e-4
    (3.0, True)
    """
    if _core.in_transform():
        raise TraceError(_OP, "call it outside jit and grad; it compiles its own step")
    size = _arguments.integer(_OP, "batch_size", batch_size, low=1)
    seed = None if seed is None else _arguments.integer(_OP, "seed", seed, low=0)
    folder = None if checkpoint is None else as_path(_OP, "checkpoint", checkpoint)
    if checkpoint_every is not None:
        checkpoint_every = _arguments.integer(_OP, "checkpoint_every", checkpoint_every, low=1)
        if folder is None:
            raise ArgumentError(_OP, "checkpoint_every needs a folder; pass one as checkpoint")
    if not isinstance(resume, str) or resume not in ("same", "changed"):
        reason = f"resume must be 'same' or 'changed', got {resume!r}"
        raise ArgumentError(_OP, reason, {"resume": resume})
    settings = Settings(
        accumulate=_arguments.integer(_OP, "accumulate", accumulate, low=1),
        clip_norm=_limit("clip_norm", clip_norm),
        clip_value=_limit("clip_value", clip_value),
        autocast=_autocast_dtype(autocast),
    )
    objective, measures = Loss(_OP, loss), _metrics.resolve(_OP, metrics)
    hooks, reading = _callbacks.resolve(callbacks), Reading(_OP, class_axis, threshold)
    _check_optimizer(require_module(_OP, model), optimizer)
    parts = _parts()
    run = Run(model, optimizer, _arguments.integer(_OP, "epochs", epochs, low=0))
    run._modes = {"loss": "min", **{name: metric.mode for name, metric in measures.items()}}
    run._may_log_more = any(map(_callbacks.is_users, hooks))
    run._team = parts.team

    with ExitStack() as stack:
        store = None if folder is None else Store(folder, run._team)
        if store is not None:
            stack.enter_context(store.opened())
        has_classes = objective.kind not in (None, "values")
        saved = None if store is None else store.schema()
        tables = Tables(_OP, model, saved=saved, text_labels=has_classes)
        options = {"batch_size": size, "shuffle": shuffle, "seed": seed}
        batches = parts.batches("data", data, model, tables, **options)
        held_out = evaluation = None
        if validation is not None:
            held_out = parts.batches("validation", validation, model, tables, batch_size=size)
            scores = Scores(model, held_out, objective, measures, reading)
            evaluation = Evaluation(model, held_out, scores, settings.autocast, compile)
            run._modes |= {f"val_{name}": mode for name, mode in run._modes.items()}
        scores = Scores(model, batches, objective, measures, reading)
        step = parts.step(model, optimizer, scores, settings, batches.device)
        progress = Progress(run, batches.count, verbose and run._team.rank == 0)
        arguments = {**vars(settings), "seed": seed, "class_axis": class_axis}
        run._setup = setup = Setup(model, optimizer, objective, batches, held_out, arguments)

        stack.enter_context(batches.opened())
        # A loss keeps its modes, since it may hold a teacher that has to stay in evaluation mode.
        mode = stack.enter_context(Mode([model], training=True, kept=scores.modules()))
        if seed is not None:
            # A stream of its own, which no other thread draws from.
            stack.enter_context(random._using(random.Generator()))
            random.seed(seed)
        saver = None
        if store is not None:
            with mode.turn():
                allows = resume == "changed"
                saver = parts.checkpoint(store, run, setup, step, batches, hooks, loss, allows)
        parts.loop(
            run=run,
            step=step,
            batches=batches,
            validation=evaluation,
            callbacks=hooks,
            checkpoint=saver,
            checkpoint_every=checkpoint_every,
            progress=progress,
            compile=compile,
            loss=loss,
            mode=mode,
            tables=tables,
            setup=setup,
        ).train()
    return run.history


class _Parts(NamedTuple):
    """The classes that a run is made of."""

    source: type[Batches] = Batches
    step: type[Step] = Step
    checkpoint: type[Checkpoint] = Checkpoint
    loop: type[Loop] = Loop
    team: _team.Team = _team.ALONE

    def batches(
        self, name: str, data: Any, model: Module, tables: Tables, **options: Any
    ) -> Batches:
        if isinstance(data, Iterator):
            raise TypeError(
                f"{_OP}: {name} is read once for each epoch, and a {type(data).__name__} can be "
                "read only once; pass arrays, a dataset, or an object whose __iter__ starts again"
            )
        return self.source(_OP, name, data, model, tables, **options)


def _parts() -> _Parts:
    if not _team.has_others():
        return _Parts()
    from burnish.train import _ranks

    return _Parts(
        _ranks.Shards, _ranks.SharedStep, _ranks.SharedCheckpoint, _ranks.SharedLoop, _ranks.Ranks()
    )


def _limit(name: str, value: float | None) -> float | None:
    if value is None or _arguments.as_float(_OP, name, value) == float("inf"):
        return None
    if _arguments.real(_OP, name, value) == 0:
        reason = f"{name} must be above 0, or nothing is learned; None turns clipping off"
        raise ArgumentError(_OP, reason, {name: value})
    return float(value)


def _autocast_dtype(given: _DTypeLike | None) -> _core.DType | None:
    """Return `given` as a dtype, or else that of a `with bn.autocast` around the call."""
    if given is None:
        return _core.autocast_dtype()
    with error_context(_OP, "in autocast, "), _devices.autocast(_core.as_dtype(given)):
        return _core.autocast_dtype()


def _check_optimizer(model: Module, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{_OP}: optimizer must be one such as optim.Adam(model), got {optimizer!r:.60}"
        )
    own = {id(parameter) for parameter in model.parameters().values()}
    if not any(id(parameter) in own for parameter in optimizer._params.values()):
        reason = "the optimizer holds none of this model's parameters; make it from this model"
        raise ArgumentError(_OP, reason)
    optimizer._check_modules(_OP)
    # An optimizer that was given `parameters()` knows only the names that they had.
    held = {id(parameter) for parameter in optimizer._params.values()}
    gone = {name for name, parameter in optimizer._params.items() if id(parameter) not in own}
    current = model._trainable_parameters().items()
    refuse_new_parameters(_OP, [name for name, p in current if name in gone and id(p) not in held])
    if plain := [name for name, p in optimizer._params.items() if not isinstance(p, Parameter)]:
        reason = f"the optimizer holds plain tensors, {_arguments.listed(plain)}"
        raise ArgumentError(_OP, f"{reason}; make each an nn.Parameter", {"names": plain})
    if not any(map(is_trainable, optimizer._params.values())):
        raise ArgumentError(_OP, "every parameter of the optimizer is frozen; unfreeze some")
