"""Reading a prompt and decoding, beside `llama-bench`, with the same GGUF file and threads.

It then times what batches, a cached turn and drafts gain over Burnish's own plain decoding.

    python bench/generate.py [--model NAME_OR_FILE ...] [--device D] [--threads N] [--folder F]

It needs llama.cpp's programs, on PATH or in build/llama/bin:

    micromamba create -p build/llama -c conda-forge llama.cpp

That build may use no AVX, so each file's rows start with what it does use. `--llama` takes another.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import burnish as bn
from report import Report, show_bytes
from timing import Absent, Crashed, Mismatch, in_new_process, settle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("q8_0", "q4_0")
# For each task: the prompt's tokens, the new tokens, llama-bench's flags, and the target ratio.
# Both sides run the model once for the prompt, and 128 times from an empty cache to decode.
TASKS = {
    "prompt": (512, 1, ("-p", 512, "-n", 0), 1.8),
    "decode": (1, 128, ("-p", 0, "-n", 128), 1.2),
}
SPARE_BYTES = 150_000_000
TEXT = "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years, and"
# As a share of the logits' spread. Each side rounds activations to 8 bits in its own way, which
# moves them by a few hundredths of it; a wrong layout or rotation moves them by most of it.
TOLERANCE = 0.15
PROMPTS = np.random.default_rng(0)
# A text that a model goes on with by quoting it, as it does in editing and in extracting.
QUOTED = (
    f"{TEXT} lit the lamp. He wound the clockwork, wiped the salt from each of the eight panes, "
    "and wrote the wind, the tide and the names of two passing ships in the log. Then he made tea "
    "on the iron stove, carried it out to the gallery, and watched the fog come in over the reef "
    "until he could no longer tell the water from the sky. At midnight he sounded the horn.\n"
)
TOOLS = Path(__file__).parents[1] / "build/llama/bin"


def llama(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    """Run one of llama.cpp's programs."""
    path = shutil.which(program)
    if path is None:
        raise Absent(f"{program} is not installed")
    child = subprocess.run([path, *map(str, arguments)], capture_output=True, errors="replace")
    if child.returncode:
        raise Crashed(f"{program} ended with status {child.returncode}: {child.stderr[-300:]}")
    return child


def placed(device: bn.Device, threads: int) -> tuple[object, ...]:
    """Return the flags that put llama.cpp on our kind of device."""
    return "-t", threads, *(("-ngl", 0, "-dev", "none") if device.kind == "cpu" else ("-ngl", 999))


def make_file(name: str, scheme: str, folder: Path) -> Path:
    """Return a file in which llama.cpp has quantized every weight to `scheme`."""
    whole, file = (folder / f"{Path(name).name}-{each}.gguf" for each in ("f16", scheme))
    if not file.exists():
        if not whole.exists():
            bn.models.save(whole, bn.models.load(name, dtype=bn.float16, device="cpu"))
        llama("llama-quantize", "--pure", whole, file, scheme)
    return file


def check(model: Any, file: Path, device: bn.Device, threads: int) -> str:
    """Raise unless llama.cpp scores a text as we do, and would go on as our decoding did.

    Return the features that it says it was built with.
    """
    start = model.tokenizer.encode(TEXT)
    *tokens, chosen = start + model.generate(start, max_new_tokens=8, stop_tokens=[])
    with tempfile.TemporaryDirectory() as folder:
        text = model.tokenizer.decode(tokens)
        saving = "--save-logits", "--logits-output-dir", folder
        options = "-p", text, "-c", 512, *placed(device, threads), *saving
        log = llama("llama-debug", "-m", file, *options).stderr
        stem = Path(folder) / f"llamacpp-{file.stem}"
        read = np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()
        theirs = np.fromfile(f"{stem}.bin", np.float32)
    if read != tokens:
        raise Mismatch(f"llama.cpp reads the text as {read}, and we as {tokens}")
    ours = model(np.array([tokens]))[0, -1].astype(bn.float32).numpy()
    error, allowed = (ours - theirs).std(), TOLERANCE * theirs.std()
    if not error <= allowed:
        raise Mismatch(f"the logits differ by {error:.3g}, and {allowed:.3g} is allowed")
    if not theirs[chosen] >= theirs.max() - 3 * allowed:
        raise Mismatch(f"we decode token {chosen}, and llama.cpp {theirs.argmax()}")
    return " ".join(re.findall(r"(\w+) = 1 \|", log.partition("system_info")[2]))


def unseen(model: Any, count: int, length: int) -> list[list[int]]:
    """Return new prompts, of which the model has cached nothing."""
    return PROMPTS.integers(model.config.vocabulary, size=(count, length)).tolist()


def timed(model: Any, prompt: Any, new: int, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    made = model.generate(prompt, max_new_tokens=new, stop_tokens=[], **options)
    return made, time.perf_counter() - start


def our_rate(model: Any, length: int, new: int, streams: int = 1) -> float:
    """Return the tokens a second of one whole call of `generate`."""
    made, seconds = timed(model, unseen(model, streams, length), new)
    if any(len(each) != new for each in made):
        raise Mismatch(f"expected {new} new tokens, got {[len(each) for each in made]}")
    return streams * (length + new - 1) / seconds


def their_rate(file: Path, flags: tuple[object, ...], device: bn.Device, threads: int) -> float:
    """`llama-bench` loads the model and warms up outside the time that it reports."""
    options = *flags, *placed(device, threads), "-r", 1, "-o", "json"
    (result,) = json.loads(llama("llama-bench", "-m", file, *options).stdout)
    if device.kind != "cpu" and not result["gpu_info"]:
        raise Absent("this build of llama.cpp finds no GPU")
    return float(result["avg_ts"])


def footprint(file: str, threads: int) -> dict[str, int]:
    """Load a model, read a prompt and decode. Return this process's peak and the cache's size."""
    bn.set_num_threads(threads)
    model = bn.models.load(file)
    length, new, config = TASKS["prompt"][0], TASKS["decode"][1], model.config
    our_rate(model, length, new)
    # Only the positions in use count, in float32, and not the capacity that they are rounded to.
    cache = 2 * config.layers * config.kv_heads * config.head_width * (length + new) * 4
    peak = Path("/proc/self/status").read_text().partition("\nVmHWM:")[2].split()[0]
    return {"peak": int(peak) * 1024, "cache": cache}


def speed_rows(report: Report, file: Path, device: bn.Device, threads: int, rounds: int) -> None:
    model = bn.models.load(file, device=device)
    report.row(f"`{file.stem}`", "", f"built with {check(model, file, device, threads)}")
    for task, (length, new, flags, target) in TASKS.items():
        ours, theirs = [], []
        for _ in range(rounds):
            settle()
            theirs.append(their_rate(file, flags, device, threads))
            # The other side has just had the processor's caches, and warms up in each round too.
            our_rate(model, length, new)
            ours.append(our_rate(model, length, new))
        ratio_row(report, f"{file.stem} {task}", ours, theirs, target)


def ratio_row(
    report: Report, name: str, ours: Sequence[float], theirs: Sequence[float], target: float | None
) -> None:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    report.row(
        f"`{name}`",
        f"{statistics.median(ours):,.0f}",
        f"{statistics.median(theirs):,.0f}",
        f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        "" if target is None else report.verdict(name, f"≥ {target:g}", ratio >= target),
    )


def streams(model: Any) -> tuple[float, float]:
    return our_rate(model, 1, 128, streams=8), our_rate(model, 1, 128)


def second_turn(model: Any) -> tuple[float, float]:
    """Return first tokens a second for 512 old tokens and 32 new ones, and for 544 new ones."""
    (first,), (more,) = unseen(model, 1, 480), unseen(model, 1, 32)
    reply, _ = timed(model, first, 32)
    cached = timed(model, first + reply + more, 1)[1]
    return 1 / cached, 1 / timed(model, unseen(model, 1, 544), 1)[1]


def drafted(text: str, draft: Any, model: Any, **options: Any) -> tuple[float, float]:
    """Return the tokens a second after a cached text, with drafts and without."""
    timed(model, text, 1)
    fast, plain = (timed(model, text, 64, draft=each, **options)[1] for each in (draft, None))
    return 64 / fast, 64 / plain


def engine_rows(report: Report, file: Path, device: bn.Device, rounds: int, draft: Any) -> None:
    model = bn.models.load(file, device=device)
    gains = {
        "8 streams": (streams, 3.5),
        "second turn's first token": (second_turn, 5),
        "n-gram drafts, quoting": (partial(drafted, QUOTED * 2 + TEXT, "ngram"), None),
        "n-gram drafts, sampling": (partial(drafted, TEXT, "ngram", temperature=1, seed=0), None),
    }
    if draft is not None:
        gains["a model's drafts"] = (
            partial(drafted, TEXT, bn.models.load(draft, device=device)),
            None,
        )
    for task, (rates, target) in gains.items():
        rates(model)
        settle()
        ours, plain = zip(*[rates(model) for _ in range(rounds)], strict=True)
        ratio_row(report, f"{file.stem} {task}", ours, plain, target)


def memory_row(report: Report, file: Path, threads: int) -> None:
    if sys.platform != "linux":
        raise Absent("it is read from /proc")
    arguments = ["--footprint", str(file), "--threads", str(threads)]
    used = in_new_process(__file__, arguments, {"BURNISH_DEVICE": "cpu"})
    limit = (size := file.stat().st_size) + used["cache"] + SPARE_BYTES
    met = report.verdict(f"{file.stem} memory", f"≤ {show_bytes(limit)}", used["peak"] <= limit)
    report.row(f"`{file.stem}`", *map(show_bytes, (size, used["cache"], used["peak"])), met)


def main() -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    add = parser.add_argument
    add("--model", nargs="+", default=[MODEL], help="names or folders, or GGUF files to use as is")
    add("--device", default="cpu")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    add("--threads", type=int, default=cores)
    add("--rounds", type=int, default=5)
    add("--draft", help="a small model with the same vocabulary, to time its drafts")
    add("--folder", type=Path, help="keeps the GGUF files for the next run")
    add("--llama", type=Path, default=TOOLS, help="a folder of its programs, searched before PATH")
    add("--strict", action="store_true", help="exit with 1 if a target is missed")
    add("--footprint", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.footprint:
        print(json.dumps(footprint(options.footprint, options.threads)))
        return 0

    os.environ["PATH"] = f"{options.llama}{os.pathsep}{os.environ['PATH']}"
    bn.set_num_threads(options.threads)
    device, report, files = bn.Device(options.device), Report(), []
    print(f"{bn.device_info(device)['name']}, {options.threads} threads, {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        report.table("Tokens a second", "Burnish", "llama.cpp", "Ratio", "Target")
        for name in options.model:
            for scheme in [""] if name.endswith(".gguf") else SCHEMES:
                with report.attempt(f"{name} {scheme}".strip()):
                    files.append(make_file(name, scheme, folder) if scheme else Path(name))
                    speed_rows(report, files[-1], device, options.threads, options.rounds)
        report.table("Tokens a second", "Burnish", "Plain", "Ratio", "Target")
        for file in files:
            with report.attempt(f"{file.stem} gains"):
                engine_rows(report, file, device, options.rounds, options.draft)
        if device.kind == "cpu":
            report.table("Resident memory", "File", "KV cache", "Peak", "Target")
            for file in files:
                with report.attempt(file.stem):
                    memory_row(report, file, options.threads)
    return report.finish(options.strict)


if __name__ == "__main__":
    sys.exit(main())
