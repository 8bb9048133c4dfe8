"""`burnish serve` beside llama.cpp's `llama-server`, with the same GGUF file and threads.

    python bench/serve_chat.py FILE.gguf [--llama FOLDER] [--threads N]

Eight clients stream greedy completions of prompts that share no prefix. Then one client times the
first token of a chat's second turn, after its first turn and with none before it. The servers take
turns, and share the machine with the clients. Use a build of llama.cpp for this processor.
"""

import argparse
import http.client
import itertools
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import burnish as bn
from serve import PATIENCE, launched
from timing import Crashed, Mismatch

CLIENTS, REQUESTS_EACH = 8, 2
PROMPT_WORDS, NEW_TOKENS, HISTORY_WORDS = 120, 128, 900
THROUGHPUT_TARGET, CACHE_TARGET = 1.3, 5.0
NOUNS = ("keeper", "sailor", "child", "doctor", "farmer", "teacher", "stranger", "captain")
VERBS = ("saw", "followed", "helped", "called", "thanked", "met", "found", "warned")


class Streamed(NamedTuple):
    text: str
    first_token_seconds: float
    usage: dict[str, Any]


def story(number: int, words: int) -> str:
    """Return a text that starts with its number, so that no cache holds any of it."""
    draw = random.Random(number).choice
    sentences = (f"The {draw(NOUNS)} {draw(VERBS)} the {draw(NOUNS)}." for _ in range(words // 6))
    return f"{str(number)[::-1]}. {' '.join(sentences)} Then"


def stream(port: int, route: str, message: dict[str, Any]) -> Streamed:
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    body = json.dumps(message | options | {"ignore_eos": True})
    text, first, usage = "", 0.0, {}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        start = time.perf_counter()
        connection.request("POST", route, body, {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise Mismatch(f"port {port} answered {response.status}: {response.read()!r}")
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                for choice in chunk["choices"]:
                    text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                first = first or bool(text) * (time.perf_counter() - start)
                usage = chunk.get("usage") or usage
    if usage.get("completion_tokens") != message["max_tokens"]:
        raise Mismatch(f"port {port} was asked for {message['max_tokens']} tokens: {usage}")
    return Streamed(text, first, usage)


def throughput(port: int, prompts: list[str]) -> tuple[float, list[Streamed]]:
    """Return the new tokens a second, with the time to read the prompts included."""

    def complete(prompt: str) -> Streamed:
        return stream(port, "/v1/completions", {"prompt": prompt, "max_tokens": NEW_TOKENS})

    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        replies = list(pool.map(complete, prompts))
        return len(prompts) * NEW_TOKENS / (time.perf_counter() - start), replies


def check_agreement(ours: list[Streamed], theirs: list[Streamed]) -> None:
    """Each side rounds in its own way, so greedy texts part in time, but mostly start alike."""
    pairs = list(zip(ours, theirs, strict=True))
    if any(a.usage["prompt_tokens"] != b.usage["prompt_tokens"] for a, b in pairs):
        raise Mismatch("the servers read different numbers of tokens")
    if 2 * sum(a.text.split()[:1] == b.text.split()[:1] for a, b in pairs) < len(pairs):
        raise Mismatch(f"the texts differ, such as {ours[0].text!r} and {theirs[0].text!r}")


def second_turn(port: int, number: int) -> tuple[float, float, int]:
    """Return the seconds to its first token with the cache and without, and its prompt's tokens."""

    def chat(*turns: str) -> Streamed:
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": text} for text in turns]
        return stream(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 16})

    opening, question = story(number, HISTORY_WORDS), "Who was the last to be thanked?"
    answer = chat(opening).text
    cached = chat(opening, answer, question)
    # Another first word leaves only the template's own opening in the cache.
    cold = chat(f"{chr(ord('A') + number % 26)} {opening}", answer, question)
    return cached.first_token_seconds, cold.first_token_seconds, cached.usage["prompt_tokens"]


@contextmanager
def llama_server(program: str, file: str, threads: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "-t", threads, "-ngl", 0, "-np", CLIENTS, "-c", 2048 * CLIENTS, "--log-disable"
    command = [program, "-m", file, "--host", "127.0.0.1", *map(str, ("--port", port, *flags))]
    with subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Crashed("llama-server did not start")
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def is_ready(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    with closing(connection), suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def measure(ports: list[int], rounds: int) -> list[list[float]]:
    """Return each server's medians: tokens a second, and what `second_turn` gives."""
    figures: list[list[tuple[float, ...]]] = [[] for _ in ports]
    numbers = itertools.count(100)
    # The first round is short, and only warms up.
    for each in (1, *[REQUESTS_EACH] * rounds):
        prompts = [story(next(numbers), PROMPT_WORDS) for _ in range(CLIENTS * each)]
        rates, replies = zip(*(throughput(port, prompts) for port in ports), strict=True)
        check_agreement(replies[0], replies[-1])
        number = next(numbers)
        for own, port, rate in zip(figures, ports, rates, strict=True):
            own.append((rate, *second_turn(port, number)))
    return [list(map(statistics.median, zip(*own[1:], strict=True))) for own in figures]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", help="a GGUF file with a chat template")
    add("--llama", default="", help="a folder with llama-server, searched before PATH")
    add("--threads", type=int, default=bn.get_num_threads())
    add("--rounds", type=int, default=3, help="how often each server is timed")
    add("--strict", action="store_true", help="also fail if a target is missed")
    arguments = parser.parse_args()
    file, threads = arguments.file, arguments.threads
    peer = shutil.which("llama-server", path=arguments.llama + os.pathsep + os.environ["PATH"])
    try:
        with ExitStack() as stack:
            ports = [stack.enter_context(launched(file, "--device", "cpu", "--threads", threads))]
            if peer:
                ports.append(stack.enter_context(llama_server(peer, file, threads)))
            figures = measure(ports, arguments.rounds)
    except (Mismatch, Crashed, OSError) as error:
        print(f"Failed: {type(error).__name__}: {error}", file=sys.stderr)
        return 1

    print(f"| Server | Tokens a second, {CLIENTS} clients | Second turn | With no cache | Gain |")
    print("|---" * 5 + "|")
    for name, (rate, cached, cold, _) in zip(("Burnish", "llama.cpp"), figures, strict=False):
        times = f"{cached * 1e3:,.0f} ms | {cold * 1e3:,.0f} ms | {cold / cached:.1f} times"
        print(f"| {name} | {rate:.0f} | {times} |")
    rate, cached, cold, length = figures[0]
    ratio = rate / figures[1][0] if peer else float("nan")
    print(f"\nThroughput: {ratio:.2f} times llama.cpp's; target {THROUGHPUT_TARGET:g}.")
    print(f"The second turn has {length:.0f} tokens; the target for its gain is {CACHE_TARGET:g}.")
    is_met = ratio >= THROUGHPUT_TARGET and cold / cached >= CACHE_TARGET
    return int(arguments.strict and not is_met)


if __name__ == "__main__":
    sys.exit(main())
