"""`burnish transcribe`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING

from burnish._cli.generate import load_model, show
from burnish._errors import ArgumentError, BurnishError

if TYPE_CHECKING:
    from burnish.models._transcribe import Transcription

HELP = "write down what is said in recordings, as text, subtitles or JSON"

_OP = "transcribe"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("files", metavar="FILE", nargs="+", help="sound or video; - is standard input")
    add("--format", choices=("text", "srt", "vtt", "json"), default="text", help="by default, text")
    add("--language", help="a code or a name; by default, it is found")
    add("--translate", action="store_true", help="write English, whatever is spoken")
    add("--num-beams", type=int, metavar="N", help="search with N beams")
    add("--quantize", metavar="SCHEME", help="such as int8")
    add("--device", help="such as cpu or cuda:0; by default, the best")


def run(arguments: argparse.Namespace) -> int:
    from burnish.models._transcribe import Transcription

    files, form = arguments.files, arguments.format
    if len(files) > 1 and form in ("srt", "vtt"):
        reason = f"subtitles are for one recording, got {len(files)}; pass each alone"
        raise ArgumentError(_OP, f"{reason}, or use --format json")
    task = "translate" if arguments.translate else None
    job = Transcription(load_model(arguments), arguments.language, task, True, arguments.num_beams)
    # Subtitles are UTF-8 whatever the locale, which may lack the language's letters.
    if not sys.stdout.isatty() and hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    status = 0
    for file in files:
        # One bad file does not cost the others' work.
        try:
            _write(job, file, form, f"{file}: " if len(files) > 1 else "")
        except BurnishError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
    return status


def _write(job: Transcription, file: str, form: str, label: str) -> None:
    """Print the segments of each window as soon as they are known."""
    from burnish.models._jobs.progress import Progress
    from burnish.models._sound import Recording
    from burnish.models._subtitles import HEADERS, cue

    recording = Recording(_OP, sys.stdin.buffer.read() if file == "-" else file, job.mel.rate)
    track, shown = job.track(recording), 0
    show(HEADERS.get(form, ""))
    is_hidden = form == "json" or not sys.stdout.isatty()
    with Progress(_OP, recording.seconds, "seconds", is_hidden) as progress:
        for seconds in job.windows([track]):
            progress.advance(seconds)
            for segment in track.segments[shown:] if form != "json" else ():
                shown += 1
                show(f"{label}{segment.text}\n" if form == "text" else cue(form, shown, segment))
    if form == "json":
        show(json.dumps({"file": file, **dataclasses.asdict(job.transcript(track))}) + "\n")
