"""The segments of a transcript as SubRip or WebVTT subtitles."""

from burnish.models._transcribe import Segment

# What a file of each format starts with.
HEADERS = {"srt": "", "vtt": "WEBVTT\n\n"}


def cue(form: str, number: int, segment: Segment) -> str:
    times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
    # An empty line would end the cue.
    text = " ".join(segment.text.split())
    if form == "srt":
        return f"{number}\n{times.replace('.', ',')}\n{text}\n\n"
    return f"{times}\n{text.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')}\n\n"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
