"""What quantizing costs in perplexity: `bn.quantize` in Burnish, beside llama.cpp's own tools.

Both start from one float32 GGUF file, give each tensor the same type, and score the same tokens
of Python's language reference. The exit status is 1 if they differ by more than 2%. Conda-forge's
llama.cpp multiplies through BLAS, which rounds no input, so our exact product is what is compared.
"""

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import burnish as bn
from burnish.models._gguf.reader import File

# SmolLM2's width is no multiple of the block of q4_k.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("q8_0", "q4_0"),
    "openai-community/gpt2": ("q8_0", "q4_0", "q4_k"),
}
CONTEXT = 512
TARGET = 0.02
_FOLDERS = [str(Path(__file__).parents[1] / "build" / "llama" / "bin"), os.environ["PATH"]]


def prose():
    """The reference's paragraphs, each once and on one line, without code, grammar or tables."""
    paragraphs = (p for name in sorted(topics) for p in topics[name].split("\n\n"))
    kept = (" ".join(p.split()) for p in paragraphs if p[:1].isalpha() and p.endswith("."))
    return "\n\n".join(dict.fromkeys(kept))


def llama(tool, *arguments):
    program = shutil.which(f"llama-{tool}", path=os.pathsep.join(_FOLDERS))
    if program is None:
        sys.exit(f"llama-{tool} is not on PATH; install llama.cpp from conda-forge")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
    output = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        sys.exit(f"llama-{tool} failed:\n{output[-2000:]}")
    return output


def their_perplexity(path, text, chunks, threads):
    sizes = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", chunks, "-t", threads]
    output = llama("perplexity", "-m", path, "-f", text, "--no-escape", "--no-warmup", *sizes)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output)[1])


def our_perplexity(model, tokens):
    """Each chunk stands alone, and its first half is only context, as in `llama-perplexity`."""
    half, losses = CONTEXT // 2, []
    for chunk in tokens:
        logits = model.logits(model.features(chunk[None])[0, half:-1])
        losses.append(bn.nn.functional.cross_entropy(logits, chunk[half + 1 :]).item())
    return math.exp(sum(losses) / len(losses))


def types_in(path):
    return {name: entry.kind for name, entry in File(str(path)).entries.items()}


def measure(name, schemes, folder, chunks, threads):
    """Print a row for float32 and for each scheme, and yield each relative difference."""
    model, text = bn.models.load(name), folder / "text.txt"
    text.write_text(prose(), "utf-8")
    ids = model.tokenizer.encode(prose())
    chunks = min(chunks, len(ids) // CONTEXT)
    tokens = bn.asarray(ids[: chunks * CONTEXT]).reshape(chunks, CONTEXT)
    if start := model.tokenizer.encode(""):
        tokens[:, 0] = start[0]
    source, ours, theirs = (folder / f"{stem}.gguf" for stem in ("source", "ours", "theirs"))
    bn.models.save(source, model)

    print(f"\n{name}, {chunks} chunks of {CONTEXT} tokens, on {tokens.device}")
    print("scheme   Burnish    exact  llama.cpp  difference  exact on its file    MB  quantizing")
    for scheme in ("float32", *schemes):
        small, path, seconds = model, source, 0.0
        if scheme != "float32":
            began = time.perf_counter()
            small = bn.quantize(model, scheme)
            path, seconds = theirs, time.perf_counter() - began
            bn.models.save(ours, small)
            llama("quantize", "--pure", source, theirs, scheme, threads)
            if unlike := types_in(ours).items() ^ types_in(theirs).items():
                sys.exit(f"the two gave some tensors different types: {sorted(unlike)[:6]}")
        usual, peer = our_perplexity(small, tokens), their_perplexity(path, text, chunks, threads)
        with bn.precision(quantized="exact"):
            own, crossed = (our_perplexity(each, tokens) for each in (small, bn.models.load(path)))
        print(
            f"{scheme:7} {usual:8.3f} {own:8.3f} {peer:10.3f} {own / peer - 1:+11.2%} "
            f"{crossed:18.3f} {path.stat().st_size / 1e6:5.0f} {seconds:9.1f} s",
            flush=True,
        )
        yield own / peer - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="names or folders")
    parser.add_argument("--schemes", nargs="+", choices=["q8_0", "q4_0", "q4_k"])
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    bn.set_num_threads(options.threads)
    differences = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            schemes = options.schemes or MODELS.get(name, ("q8_0", "q4_0"))
            differences += measure(name, schemes, Path(folder), options.chunks, options.threads)
    return int(not all(abs(difference) <= TARGET for difference in differences))


if __name__ == "__main__":
    sys.exit(main())
