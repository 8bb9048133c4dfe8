"""A CUDA kernel's machine code, from NVIDIA's packages of NVRTC and nvdisasm."""

import ctypes
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Those with which Burnish compiles.
OPTIONS = ("--fmad=false", "--no-cache")
# After an instruction's address and condition, its name with its modifiers, and its operands.
INSTRUCTION = re.compile(r"^\s*/\*(\w+)\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*);", re.MULTILINE)
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


@dataclass(frozen=True)
class Kernel:
    kind: str
    arch: int
    registers: int
    # The bytes that a thread stores for want of registers.
    spills: int
    # Each instruction's name and modifiers, as in `LDG.E.128`.
    code: list[str]
    loops: list[range]

    def loop(self) -> list[str]:
        """Return the names in the shortest of the loops with the most multiplications."""
        bodies = [[self.code[at].partition(".")[0] for at in loop] for loop in self.loops]
        return max(bodies, key=lambda body: (body.count("HMMA"), body.count("FFMA"), -len(body)))

    def per_tensor_op(self) -> float:
        """Count the instructions of the main loop, those of any inner loop once."""
        body = self.loop()
        return len(body) / body.count("HMMA") if "HMMA" in body else float("inf")

    def loaded(self) -> int:
        return self._bytes("LDG")

    def stored(self) -> int:
        return self._bytes("STG")

    def _bytes(self, name: str) -> int:
        accesses = (op.split(".") for op in self.code if op.startswith(f"{name}."))
        return sum(next((WIDTHS[it] for it in parts if it in WIDTHS), 4) for parts in accesses)


def _find(pattern: str) -> Path:
    """Return the last such file on the path, since a simulated one may come before NVIDIA's."""
    found = [file for entry in sys.path for file in Path(entry).glob(f"nvidia/cu13/{pattern}")]
    if not found:
        sys.exit(f"found no nvidia/cu13/{pattern}; run `make machine-code`, which installs it")
    return found[-1]


@cache
def _nvrtc() -> ctypes.CDLL:
    # NVRTC opens its builtins by their bare name, which works only if they are already loaded.
    ctypes.CDLL(str(_find("lib/libnvrtc-builtins.so.*")))
    return ctypes.CDLL(str(_find("lib/libnvrtc.so.13")))


def _compile(source: bytes, arch: int) -> tuple[bytes, str]:
    """Return the machine code and the assembler's report."""
    nvrtc, program, include = _nvrtc(), ctypes.c_void_p(), _find("include/nvrtc.h").parent
    options = (
        *OPTIONS,
        f"-arch=sm_{arch}",
        "--ptxas-options=-v",
        f"-I{include}",
        f"-I{include}/cccl",
    )
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None)
    texts = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    failure = nvrtc.nvrtcCompileProgram(program, len(options), texts)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    cubin, log = fetch("CUBIN"), fetch("ProgramLog").decode()
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failure:
        raise RuntimeError(log)
    return cubin, log


def kind_of(file: Path) -> str:
    """Return that of the kernel in a file that Burnish wrote."""
    return file.stem.removeprefix("burnish_").rpartition("_")[0]


def compile_kernel(file: Path, arch: int) -> Kernel:
    """Compile a file that Burnish wrote, and leave the listing beside it."""
    cubin, log = _compile(file.read_bytes(), arch)
    binary = file.with_suffix(f".sm_{arch}.cubin")
    binary.write_bytes(cubin)
    listing = subprocess.check_output([_find("bin/nvdisasm"), "--print-code", binary], text=True)
    binary.with_suffix(".sass").write_text(listing)
    code: list[str] = []
    labels, loops = {}, []
    for line in listing.splitlines():
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif (found := INSTRUCTION.match(line)) and found[2] != "NOP":
            target = re.search(r"`\((.*)\)", found[3])
            code.append(found[2])
            if found[2].startswith("BRA") and target and target[1] in labels:
                loops.append(range(labels[target[1]], len(code)))
    registers, spills = (
        int(re.findall(rf"(\d+) {it}", log)[0]) for it in ("registers", "bytes spill stores")
    )
    return Kernel(kind_of(file), arch, registers, spills, code, loops)
