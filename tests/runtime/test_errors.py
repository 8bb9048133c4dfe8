"""The error classes, and what the errors that Burnish raises carry."""

import copy
import pickle

import pytest

import burnish as bn
from burnish import _core
from ops.compare import raises

BUILT_IN_BASES = {
    bn.ShapeError: ValueError,
    bn.DTypeError: TypeError,
    bn.IndexOutOfRange: IndexError,
    bn.DeviceError: RuntimeError,
    bn.TraceError: RuntimeError,
    bn.OutOfMemory: MemoryError,
    bn.FormatError: ValueError,
    bn.ArgumentError: ValueError,
    bn.FileError: OSError,
    bn.MissingExtra: ImportError,
    bn.Overloaded: RuntimeError,
}

MISTAKES = {
    bn.ShapeError: ("matmul", lambda: bn.ones((2, 3)) @ bn.ones((4, 5))),
    bn.DTypeError: ("bitwise_and", lambda: bn.ones(2) & bn.ones(2)),
    bn.IndexOutOfRange: ("take", lambda: bn.take(bn.ones(2), [5])),
    bn.DeviceError: ("zeros", lambda: bn.zeros(2, device="cuda:99")),
    bn.TraceError: ("item", lambda: bn.jit(lambda x: x.item())(bn.ones(()))),
    bn.OutOfMemory: ("arange", lambda: bn.arange(2**50)),
    bn.ArgumentError: ("arange", lambda: bn.arange(0, 5, 0)),
}


def fields(error):
    return type(error), error.op, error.reason, error.details, str(error)


def test_every_error_class_is_listed_here():
    assert {*BUILT_IN_BASES, bn.train.Diverged} == set(bn.BurnishError.__subclasses__())


@pytest.mark.parametrize("kind", BUILT_IN_BASES)
def test_each_class_is_also_a_built_in(kind):
    with pytest.raises(BUILT_IN_BASES[kind], match=r"^fold: too thick$") as caught:
        raise kind("fold", "too thick", {"sheets": 8})
    assert fields(caught.value)[1:4] == ("fold", "too thick", {"sheets": 8})
    assert kind.__module__ == "burnish"


@pytest.mark.parametrize("kind", [bn.BurnishError, *BUILT_IN_BASES])
def test_errors_survive_pickling_and_copying(kind):
    error = kind("fold", "too thick", {"sheets": 8})
    error.add_note("in a worker")
    for twin in (pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
        assert fields(twin) == fields(error)
        assert twin.__notes__ == ["in a worker"]


@pytest.mark.parametrize("kind", MISTAKES)
def test_raised_errors_carry_their_fields(kind):
    op, mistake = MISTAKES[kind]
    with raises(kind, op) as caught:
        mistake()
    error = caught.value
    assert str(error) == f"{op}: {error.reason}"
    assert isinstance(error.details, dict)
    assert fields(pickle.loads(pickle.dumps(error))) == fields(error)


def test_a_message_and_its_details_give_the_values():
    with raises(bn.ShapeError) as caught:
        MISTAKES[bn.ShapeError][1]()
    assert str(caught.value) == "matmul: inner sizes differ: (2, 3) has 3, (4, 5) has 4"
    assert {(2, 3), (4, 5)} <= set(caught.value.details.values())

    with raises(bn.IndexOutOfRange) as caught:
        MISTAKES[bn.IndexOutOfRange][1]()
    assert {5, 2} <= set(caught.value.details.values())


@pytest.mark.parametrize(
    "call",
    [lambda: bn.add(1), lambda: bn.sum(bn.ones(2), axes=0), lambda: bn.sum(bn.ones(2), axis=0.5)],
)
def test_a_bad_call_is_a_type_error(call):
    with pytest.raises(TypeError):
        call()


@pytest.mark.parametrize("transform", [bn.jit, bn.grad, lambda f: bn.jit(bn.grad(f))])
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_the_users_own_exceptions_pass_through(kind, transform):
    error = kind("mine")

    def function(x):
        x * 2
        raise error

    with pytest.raises(kind) as caught:
        transform(function)(bn.ones(()))
    assert caught.value is error
    assert transform(lambda x: x * x)(bn.asarray(2.0)).item() == 4


def test_an_exception_from_the_users_own_array_passes_through():
    class Unreadable:
        def __array__(self, dtype=None, copy=None):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        bn.asarray(Unreadable())


@pytest.mark.parametrize("shape", [(2**62,), (2**40, 2**40), (2**32, 2**32), (2**63,), (2**70,)])
def test_sizes_that_overflow_are_refused(shape):
    with raises((bn.OutOfMemory, bn.ShapeError)):
        bn.ones(shape).numpy()


def test_a_view_too_large_to_copy_is_refused():
    view = bn.broadcast_to(bn.ones(1), (2**50,))
    assert view[2**49].item() == 1
    for read in (view.numpy, view.tobytes, view.tolist):
        with pytest.raises(MemoryError):
            read()


@pytest.mark.panics
def test_a_panic_becomes_an_error_and_prints_nothing(capfd):
    with pytest.raises(bn.BurnishError, match=r"internal error at .*\.rs:\d+.*provoked") as caught:
        _core.provoke_panic()
    assert type(caught.value) is bn.BurnishError
    assert capfd.readouterr().err == ""
    assert (bn.ones(1) + 1).item() == 2


def test_padding_whose_size_overflows_is_refused():
    x = bn.broadcast_to(bn.ones(1), (1, 2**22, 1, 1))
    with raises(bn.OutOfMemory):
        bn.nn.functional.conv2d(x, x, stride=2**20, padding=2**20)


def test_pooling_a_view_too_large_to_copy_is_refused():
    with raises(bn.OutOfMemory):
        bn.nn.functional.max_pool2d(bn.broadcast_to(bn.ones(1), (1, 1, 2**45)), 1)


def test_a_name_from_pytorch_gets_its_replacement():
    with pytest.raises(AttributeError, match=r"no attribute 'cat'; use bn\.concat"):
        bn.cat  # noqa: B018
    with pytest.raises(AttributeError, match=r"no attribute 'dog'$"):
        bn.dog  # noqa: B018


@pytest.mark.parametrize("given", ["", b"ab", {0: 1}, {0}])
def test_a_container_with_no_integers_in_order_is_no_shape_and_no_axes(given):
    for call in (bn.ones, lambda axis: bn.ones((2, 2)).sum(axis=axis)):
        with pytest.raises(TypeError, match="an integer or a sequence"):
            call(given)


@pytest.mark.parametrize("method", ["numpy", "tolist"])
def test_a_copy_of_a_huge_view_is_out_of_memory(method):
    with pytest.raises(bn.OutOfMemory, match=method):
        getattr(bn.broadcast_to(bn.ones(1), 2**55), method)()


def test_a_misplaced_axis_is_named():
    with pytest.raises(bn.ShapeError, match=r"input \(8, 28, 28\) has 8 on axis 0"):
        bn.nn.Conv2d(1, 2, 3)(bn.ones((8, 28, 28)))
    with pytest.raises(bn.ShapeError, match="the classes lie on axis 1"):
        bn.nn.functional.cross_entropy(bn.ones((2, 5, 7)), bn.zeros((2, 5), bn.int64))
