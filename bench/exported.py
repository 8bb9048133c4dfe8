"""Exported programs beside ONNX Runtime on the CPU: `python bench/exported.py`.

ONNX Runtime gets each model twice, from Burnish's exporter and from PyTorch's, and the faster of
the two counts. All three start from the same weights, and take and give NumPy arrays.
"""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import burnish as bn
from ours import initial_model
from timing import Side, compare, take_turns
from variants import variant
from work import Step
from workloads import CNN, RESNET_18, SEED

TARGET = 0.8


def write(step: Step, folder: Path) -> list[Path]:
    """Return the program file and the two ONNX files."""
    model, x = initial_model(step), step.arrays()[0]
    # A new batch norm changes nothing, which an optimiser might notice.
    for _ in range(3):
        model(bn.asarray(x[:4], device="cpu"))
    paths = [folder / name for name in ("ours.burnish", "ours.onnx", "pytorch.onnx")]
    for path in paths[:2]:
        bn.export(model, x[:2], path, input_names=["x"])
    peer = step.model.build(torch.nn).eval()
    peer.load_state_dict({k: torch.from_numpy(v.numpy()) for k, v in model.state_dict().items()})
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(peer, (torch.from_numpy(x[:2]),), paths[2], dynamo=False, **names)
    return paths


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = bn.get_num_threads()
    # Its idle threads otherwise spin for long enough to slow the next side down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def measure(name: str, step: Step, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        own, *others = write(step, Path(folder))
        program, sessions = bn.load_program(own, device="cpu"), list(map(session, others))
    for batch in (1, step.batch):
        x = step.arrays()[0][:batch]
        calls = [lambda x=x: np.asarray(program(x))]
        calls += [lambda x=x, each=each: each.run(None, {"x": x})[0] for each in sessions]
        sides = [Side(call, lambda _: None, np.asarray) for call in calls]
        for side in sides[1:]:
            compare(sides[0].result(), side.result(), "float32")
        ours, *theirs = take_turns(sides, rounds)
        ratio = min(statistics.median(np.divide(each, ours)) for each in theirs)
        times = " | ".join(f"{1e3 * statistics.median(each):.3g}" for each in (ours, *theirs))
        verdict = "" if ratio >= TARGET else ", **missed**"
        print(f"| `{name}` | {batch} | {times} | {ratio:.2f}{verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the models; by default, all")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    steps = {"cnn": CNN, "resnet-18": RESNET_18}
    steps |= {f"{name}-variant": variant(step, f"{SEED} {name}") for name, step in steps.items()}
    print(f"ONNX Runtime {onnxruntime.__version__}, {bn.get_num_threads()} threads, times in ms")
    print("| Model | Batch | Burnish | ONNX Runtime, our file | PyTorch's file | Ratio |")
    print("|---|---|---|---|---|---|")
    for name in arguments.names or steps:
        measure(name, steps[name], arguments.rounds)


if __name__ == "__main__":
    main()
