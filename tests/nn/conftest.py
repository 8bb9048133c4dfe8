"""Settings for PyTorch, which is the oracle here."""

import warnings

import pytest
import torch

ADVICE = "enable_nested_tensor is True|Implicit dimension|reduction: 'mean'|Using padding='same'"


@pytest.fixture(autouse=True)
def quiet_oracle():
    """On tensors this small, PyTorch's other threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ADVICE, UserWarning)
    yield
    torch.set_num_threads(threads)
