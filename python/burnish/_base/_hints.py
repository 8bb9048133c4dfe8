"""What to write in the place of PyTorch's names that are absent here."""

from collections.abc import Mapping

_GRADIENTS = "gradients are values: loss, grads = bn.value_and_grad(loss_fn)(model, ...)"
_NO_ZEROING = "gradients are values that never add up, so leave the call out"


def _by_name(hints: Mapping[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


TOP_LEVEL = _by_name(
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
MODULE = _by_name(
    {
        "zero_grad": _NO_ZEROING,
        "cpu cuda": 'use to("cpu") or to("cuda:0")',
        "float double half bfloat16": "use to(dtype), as in to(bn.float32)",
        "requires_grad_": "use freeze() or unfreeze()",
        "add_module register_module register_parameter": "use setattr(module, name, value)",
        "get_submodule": "use dict(model.named_modules())[name]",
        "get_parameter": "use parameters()[name]",
        "get_buffer": "use buffers()[name]",
        "reset_parameters": "use nn.init, or make a new layer",
        "flatten_parameters": "it is never needed, so leave the call out",
        "compile": "use bn.jit(model), or better, put bn.jit round the whole step",
        "register_forward_hook register_forward_pre_hook register_full_backward_hook": (
            "modules have no hooks; wrap the layer in a module of your own"
        ),
    }
)
PARAMETER = _by_name(
    {
        "data": "read the parameter itself, and write to it with assign(value)",
        "grad": _GRADIENTS,
        "requires_grad requires_grad_": "call freeze() or unfreeze() on its module",
    }
)
OPTIMIZER = _by_name(
    {
        "step": f"use update(grads); {_GRADIENTS}",
        "zero_grad": _NO_ZEROING,
        "param_groups add_param_group": "set opt.lr, or pass groups=[...] to the constructor",
        "state": 'use state_dict()["state"]',
    }
)
NN = _by_name(
    {
        "utils": (
            "clip with optim.clip_by_global_norm, pad with bn.data.pad_sequence, and pass "
            "lengths= to an LSTM or a GRU in the place of packing"
        ),
        "ParameterList ParameterDict": "a plain list or dict of parameters is found",
        "DataParallel parallel": "see bn.distributed",
        **{
            f"ZeroPad{n}d ConstantPad{n}d ReflectionPad{n}d ReplicationPad{n}d CircularPad{n}d": (
                "use nn.functional.pad, or the padding and padding_mode of a convolution"
            )
            for n in (1, 2, 3)
        },
    }
)
OPTIM = _by_name(
    {
        "lr_scheduler": "pass a schedule as lr: optim.cosine, step_decay, exponential or your own",
        "swa_utils": "keep a clone() of the model, and assign the averages to its parameters",
    }
)


def absent(owner: str, name: str, hints: Mapping[str, str]) -> AttributeError:
    """Return Python's error for a missing attribute, with the remedy if one is known."""
    remedy = f"; {hints[name]}" if name in hints else ""
    return AttributeError(f"{owner} has no attribute {name!r}{remedy}")
