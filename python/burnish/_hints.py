"""What to write in the place of names that PyTorch's users look for in `bn`."""

from burnish.nn import _hints

_TOP_LEVEL = _hints._by_name(
    {
        "tensor as_tensor from_numpy": "use bn.asarray",
        "no_grad inference_mode enable_grad": "nothing records outside bn.grad, so leave it out",
        "cat": "use bn.concat",
        "clamp": "use bn.clip",
        "gather": "use bn.take_along_axis",
        "unsqueeze": "use bn.expand_dims, or index with None",
        "rand randn rand_like randn_like randint randperm multinomial distributions": (
            "see bn.random, as in bn.random.normal(x.shape)"
        ),
        "manual_seed": "use bn.random.seed",
        "softmax log_softmax": "it is in nn.functional",
        "compile": "use bn.jit",
        "cuda device": 'see bn.devices(), and pass a device as a string such as "cuda:0"',
    }
)


def absent(name: str) -> AttributeError:
    return _hints.absent("module 'burnish'", name, _TOP_LEVEL)
