"""Importing the packages that only some features need."""

import importlib
from typing import Any

from burnish._errors import MissingExtra

# What each extra in pyproject.toml installs.
PACKAGES = {
    "audio": "av",
    "distributed": "mpi4py",
    "images": "pillow",
    "models": "huggingface_hub jinja2 llguidance 'tokenizers<1'",
    "onnx": "onnx",
    "plot": "matplotlib",
    "serve": "prometheus_client starlette uvicorn python-multipart",
    "tensorboard": "tensorboard",
}


def import_extra(op: str, module: str, extra: str) -> Any:
    """Import a module that one of Burnish's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        reason = (
            f"cannot import {module} ({error}); run pip install {PACKAGES[extra]}, "
            f"which is what the extra [{extra}] holds"
        )
        raise MissingExtra(op, reason, {"extra": extra}) from error
