"""A transcript as SRT or WebVTT, a cue at a time."""

import html

from blockdraft.results import SpeechSegment

HEADERS = {"srt": "", "vtt": "WEBVTT\n\n"}


def cue(segment: SpeechSegment, number: int, format: str) -> str:
    """A file's cues count from 1."""
    text = " ".join(segment.text.split())  # A blank line would end the cue.
    times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
    if format == "vtt":
        return f"{times}\n{html.escape(text, quote=False)}\n\n"
    # SRT has no escapes. An invisible word joiner keeps players from reading text as a tag or times.
    text = text.replace("<", "<\u2060").replace("-->", "--\u2060>").replace("{\\", "{\u2060\\")
    return f"{number}\n{times.replace('.', ',')}\n{text}\n\n"


def document(segments: list[SpeechSegment], format: str) -> str:
    return HEADERS[format] + "".join(cue(each, number, format) for number, each in enumerate(segments, 1))


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
