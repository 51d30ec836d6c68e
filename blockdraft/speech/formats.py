"""A transcript as text, SRT or WebVTT, a segment at a time."""

import html

from blockdraft.results import SpeechSegment

HEADERS = {"txt": "", "srt": "", "vtt": "WEBVTT\n\n"}


def written(segment: SpeechSegment, number: int, format: str) -> str:
    """Return the line or the cue of a file's segment, which count from 1."""
    text = " ".join(segment.text.split())  # A blank line would end a cue.
    if format == "txt":
        return f"{text}\n"
    times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
    if format == "vtt":
        return f"{times}\n{html.escape(text, quote=False)}\n\n"
    # SRT has no escapes. An invisible word joiner keeps players from reading text as a tag or times.
    text = text.replace("<", "<\u2060").replace("-->", "--\u2060>").replace("{\\", "{\u2060\\")
    return f"{number}\n{times.replace('.', ',')}\n{text}\n\n"


def document(segments: list[SpeechSegment], format: str) -> str:
    return HEADERS[format] + "".join(written(each, number, format) for number, each in enumerate(segments, 1))


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
