"""Put `burnish serve` under a long mixed load, check each answer, and watch its memory.

The model is a tiny random Llama with a token for each character. No two requests are alike, though
many share a prefix. Each reply is checked against the model's plain forward pass, with no cache and
no neighbours. The exit status is 1 if an answer is wrong, or if the memory is not flat.

Two bounded caches would take longer than the run to fill, and so hide a leak: the tokenizer's, of
words, and that of compiled sizes. So words are from a list, and embedded texts have few lengths.
"""

import argparse
import base64
import http.client
import json
import random
import string
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import burnish as bn
from serve import FLAT_MIB, PATIENCE, launched, scrape
from timing import Crashed, Mismatch

CLIENTS, LONGEST = 16, 192
KINDS = ("chat", "stream", "sample", "schema", "embed", "leave", "leave-stream", "too-long")
WEIGHTS = (4, 4, 3, 1, 3, 1, 2, 1)
WORDS = [f"{a}{b}{c}" for a in "bdfgkm" for b in "aeiou" for c in "lnrst"]
TEMPLATE = "{% for m in messages %}<{{ m.content }}>{% endfor %}:"
# Far above float32's rounding of these logits, and far below their spread.
TOLERANCE = 2e-3


@dataclass
class Case:
    number: int
    kind: str
    text: str
    reply: str = ""
    numbers: list[float] = field(default_factory=list)


def tiny_model() -> Any:
    bn.random.seed(0)
    symbols = [*string.digits, *string.ascii_letters, *string.punctuation, "Ġ"]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": LONGEST}
    model = bn.models.Llama({**sizes, "vocab_size": len(symbols), "eos_token_id": None}).eval()
    # Large weights make each token depend on all those before it.
    for parameter in model.parameters().values():
        parameter.assign(bn.random.normal(parameter.shape) * 0.3 + (parameter.ndim == 1))
    model.tokenizer = bn.models.Tokenizer(backend, chat_template=TEMPLATE)
    return model


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(WORDS, k=count))


def new_case(number: int) -> Case:
    draw = random.Random(number)
    shared = words(random.Random(-draw.randrange(40)), draw.randrange(20))
    text = f"{shared} {' '.join(str(number))} {words(draw, draw.randrange(8))}"
    kind = draw.choices(KINDS, WEIGHTS)[0]
    return Case(
        number, kind, (text + " ." * 16)[: len(text) // 32 * 32 + 32] if kind == "embed" else text
    )


def request(case: Case) -> tuple[str, dict[str, Any]]:
    chat = {"messages": [{"role": "user", "content": case.text}], "temperature": 0}
    chat["max_tokens"] = 60 if case.kind.startswith("leave") else 1 + case.number % 24
    match case.kind:
        case "embed":
            return "embeddings", {"input": case.text, "encoding_format": "base64"}
        case "sample":
            return "completions", {"prompt": case.text, "logprobs": 1}
        case "too-long":
            return "completions", {"prompt": case.text + " x" * LONGEST}
        case "schema":
            own = {"name": "own", "schema": {"const": {"number": case.number}}}
            form = {"type": "json_schema", "json_schema": own}
            return "chat/completions", chat | {"response_format": form, "max_tokens": 60}
    return "chat/completions", chat | {"stream": case.kind.endswith("stream")}


def ask(connection: http.client.HTTPConnection, case: Case) -> None:
    """Send a request, and keep what came in the case. A closed connection opens again."""
    route, message = request(case)
    connection.request("POST", f"/v1/{route}", json.dumps(message))
    if case.kind == "leave":
        time.sleep(case.number % 5 / 200)
        return connection.close()
    response = connection.getresponse()
    if response.status != (400 if case.kind == "too-long" else 200):
        raise Mismatch(f"request {case.number} got {response.status}: {response.read()!r}")
    if message.get("stream"):
        for line in response:
            if line.startswith(b"data: {"):
                case.reply += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
            if case.kind == "leave-stream" and len(case.reply) > case.number % 8:
                return connection.close()
    else:
        keep(case, message, json.load(response))
    if case.kind in ("chat", "stream") and len(case.reply) != message["max_tokens"]:
        raise Mismatch(f"request {case.number} got {len(case.reply)} tokens")
    return None


def keep(case: Case, message: dict[str, Any], answer: dict[str, Any]) -> None:
    if case.kind == "too-long":
        if f"has {len(message['prompt'])} tokens" not in answer["error"]["message"]:
            raise Mismatch(f"request {case.number} got the error {answer}")
    elif case.kind == "embed":
        data = base64.b64decode(answer["data"][0]["embedding"])
        case.numbers = np.frombuffer(data, "<f4").tolist()
    elif case.kind == "sample":
        (choice,) = answer["choices"]
        case.reply, case.numbers = choice["text"], choice["logprobs"]["token_logprobs"]
    else:
        case.reply = answer["choices"][0]["message"]["content"]


def check(model: Any, case: Case) -> None:
    """Raise unless a case's answer is the model's own for it."""
    if case.kind == "schema":
        is_right = json.loads(case.reply) == {"number": case.number}
    elif case.kind == "embed":
        is_right = np.allclose(case.numbers, model.embed(case.text), rtol=0, atol=TOLERANCE)
    else:
        prompt = case.text if case.kind == "sample" else f"<{case.text}>:"
        tokens = model.tokenizer.encode(prompt + case.reply)
        logits = np.asarray(forward(model, bn.asarray([tokens], device="cpu"))[0])[
            len(prompt) - 1 : -1
        ]
        own = logits[np.arange(len(logits)), tokens[len(prompt) :]]
        if case.kind == "sample":
            gaps = own - np.logaddexp.reduce(logits, axis=1) - case.numbers
        else:
            gaps = own - logits.max(axis=1)
        is_right = np.abs(gaps).max() <= TOLERANCE
    if not is_right:
        raise Mismatch(f"the answer is not the model's: {case}")


@bn.jit
def forward(model: Any, tokens: bn.Tensor) -> Any:
    return model(tokens)


def load(port: int, cases: list[Case]) -> list[float]:
    """Send every case, and return the server's MiB after each tenth of them."""
    queue, memory = iter(cases), []

    def client(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            for case in queue:
                ask(connection, case)
                if (case.number + 1) % (len(cases) // 10) == 0:
                    memory.append(scrape(port)["process_resident_memory_bytes"] / 2**20)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    deadline = time.monotonic() + PATIENCE
    held = "burnish_running_replies", "burnish_queued_requests", "burnish_cache_used_bytes"
    while any(left := list(map(scrape(port).get, held))):
        if time.monotonic() > deadline:
            raise Mismatch(f"with every client gone, {held} are {left}")
        time.sleep(0.05)
    return memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--draft", help="as for the server")
    arguments = parser.parse_args()
    if arguments.requests < 10:
        parser.error("--requests must be at least 10")
    cases = list(map(new_case, range(arguments.requests)))
    # The batch and the cache are small, so that requests queue, and pages are used again.
    flags = ["--device", "cpu", "--threads", 1, "--max-batch-size", 8, "--cache-mb", 2]
    flags += ["--draft", arguments.draft] if arguments.draft else []
    try:
        with tempfile.TemporaryDirectory() as folder:
            bn.models.save(folder, tiny_model())
            model = bn.models.load(folder, device="cpu")
            with launched(folder, *flags) as port:
                start = time.perf_counter()
                memory = load(port, cases)
                seconds, metrics = time.perf_counter() - start, scrape(port)
        for case in cases:
            if case.kind not in ("leave", "too-long"):
                check(model, case)
    except (Mismatch, Crashed, OSError) as error:
        print(f"Failed: {type(error).__name__}: {error}", file=sys.stderr)
        return 1

    left = metrics.get('burnish_requests_total{status="499"}', 0)
    kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(x.kind for x in cases).items())
    is_flat = max(memory[2:]) - memory[2] <= FLAT_MIB
    print(f"{len(cases):,} requests in {seconds:.0f} s: {kinds}.")
    print(f"Every answer was right, and {left:,.0f} requests were cancelled before their end.")
    print("The server's resident MiB after each tenth:", *(f"{each:.1f}" for each in memory))
    print(f"From the third on, that is {'flat' if is_flat else 'not flat'}.")
    return int(not is_flat)


if __name__ == "__main__":
    sys.exit(main())
