"""`burnish chat`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from burnish._cli.generate import add_model_arguments, draft_of, load_model, options_of, show
from burnish._errors import ArgumentError, FormatError, ShapeError

HELP = "talk with a language model; /clear forgets the conversation, and /exit or Ctrl-D ends it"

_OP = "chat"
Message = dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, max_new_tokens=2048)
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")


def run(arguments: argparse.Namespace) -> int:
    from burnish.models._engine.drafts import check_draft
    from burnish.models._options import generation_config, read_options

    model, options = load_model(arguments), options_of(arguments)
    if not (hasattr(model, "stream") and model.tokenizer and model.tokenizer.chat_template):
        reason = f"expected a language model with a chat template, and {arguments.model} has none"
        raise ArgumentError(_OP, f"{reason}; use `burnish generate`, or an instruction-tuned model")
    options["do_sample"] = generation_config(_OP, model).get("do_sample") is True or None
    # A bad flag is told before anything is typed.
    read_options(_OP, model, options)
    options["draft"] = draft_of(arguments)
    check_draft(_OP, model, options["draft"])
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    turns: list[Message] = []
    for line in _lines():
        if line == "/exit":
            break
        if line == "/clear":
            turns.clear()
        elif line:
            turns = _answered(model, system, [*turns, {"role": "user", "content": line}], options)
    return 0


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            # Importing it gives `input` editing and a history.
            import readline  # noqa: F401
    try:
        while True:
            yield input("> " * is_terminal).removeprefix("\N{BYTE ORDER MARK}").strip()
    except EOFError:
        show("\n" * is_terminal)
    except UnicodeDecodeError as error:
        raise FormatError(_OP, f"the input is not {error.encoding}; save it as UTF-8") from None


def _answered(
    model: Any, system: list[Message], turns: list[Message], options: dict[str, Any]
) -> list[Message]:
    """Show the reply to the last of `turns`, and return those to remember."""
    kept = _fitting(model, system, turns, options["max_new_tokens"])
    try:
        pieces = model.stream([*system, *kept], **options)
    except ShapeError as error:
        print(f"error: {error}", file=sys.stderr)
        return turns[:-1]
    if dropped := (len(turns) - len(kept)) // 2:
        print(f"(the context is full; old turns forgotten: {dropped})", file=sys.stderr)
    reply = ""
    # Ctrl-C ends the reply, and not the conversation.
    with contextlib.suppress(KeyboardInterrupt):
        for piece in pieces:
            show(piece)
            reply += piece
    show("\n")
    return [*kept, {"role": "assistant", "content": reply}]


def _fitting(model: Any, system: list[Message], turns: list[Message], most: int) -> list[Message]:
    """Leave out the oldest turns, until `most` tokens or a quarter of the context are free."""
    tokenizer, room = model.tokenizer, model._context - min(most, model._context // 4)
    while len(turns) > 1:
        text = tokenizer.render_chat([*system, *turns])
        if len(tokenizer.encode(text, add_special_tokens=False)) <= room:
            break
        turns = turns[2:]
    return turns
