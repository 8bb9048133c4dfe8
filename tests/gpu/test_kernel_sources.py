"""Kernels carry their names and lines, and `BURNISH_KERNEL_DIR` lets a developer edit them."""

import re

import numpy as np
import pytest

from gpu.process import run
from machine import NVRTC

SCRIPT = "x = bn.asarray(np.float32([5, 7])); print((x * bn.asarray(np.float32([2, 3]))).tolist())"
NAME = r"burnish_[a-z_]+_[0-9a-f]{12}"


@pytest.mark.nvrtc
def test_cuda(simulated, tmp_path):
    folder, dump = tmp_path / "kernels", tmp_path / "dump"
    environment = simulated(real_nvrtc=NVRTC, dump=dump) | {"BURNISH_KERNEL_DIR": folder}
    assert run(SCRIPT, environment) == "[10.0, 21.0]\n"
    [file], [compiled] = folder.iterdir(), dump.iterdir()
    assert re.fullmatch(NAME + r"\.cu", file.name) and f"{file.stem}(" in file.read_text()
    options = compiled.read_text().splitlines()[0].split()
    assert str(file) in options and "--generate-line-info" in options

    # Of its products, only that of the elements is of floats.
    edited, count = re.subn(r"(float (?:const )?\w+ = \w+) \* ", r"\1 - ", file.read_text())
    assert count == 1
    file.write_text(edited)
    assert run(SCRIPT, environment) == "[3.0, 4.0]\n"

    file.write_text(edited + "\nnonsense")
    where = rf"{file.name}\({len(file.read_text().splitlines())}\)"
    run(f"with pytest.raises(bn.DeviceError, match={where!r}): {SCRIPT}", environment)


@pytest.mark.vulkan
def test_vulkan(tmp_path):
    variables = {"BURNISH_DEVICE": "vulkan", "BURNISH_KERNEL_DIR": tmp_path}
    assert run(SCRIPT, **variables) == "[10.0, 21.0]\n"
    [file] = tmp_path.glob("*.spv")
    assert re.fullmatch(NAME, file.stem) and file.stem.encode() in file.read_bytes()

    # The first word of an instruction is its length and its opcode.
    words, multiply, subtract = np.fromfile(file, np.uint32), 5 << 16 | 133, 5 << 16 | 131
    assert (words == multiply).sum() == 1
    np.where(words == multiply, np.uint32(subtract), words).tofile(file)
    assert run(SCRIPT, **variables) == "[3.0, 4.0]\n"

    file.write_text("nonsense")
    run(f"with pytest.raises(bn.DeviceError, match={file.name!r}): {SCRIPT}", **variables)
