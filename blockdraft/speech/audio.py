"""Reading a recording a little at a time, as mono samples at Whisper's rate."""

import io
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from blockdraft.errors import InputError, SourceTooLongError
from blockdraft.extras import require_extra

RATE = 16_000

Samples = NDArray[np.float32]
Audio = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any]

_MAX_LOST_SECONDS = 1.0  # Ordinary files have a bad frame or two, as where a tag or a cut lies.
_MAX_CHANNELS = 64
_CANCELLED = 0.1  # A mix under this share of its channels' levels has cancelled.
_MAX_LEVEL = 32  # Floats reach about 1, unless they are integers that were not scaled.
# A playlist names other files and URLs. With no protocol allowed, FFmpeg cannot open them.
_OWN_BYTES_ONLY = {"protocol_whitelist": "none"}
# These state their exact length, so a shorter stream has been cut off. For others it may be an estimate.
_EXACT_FORMATS = ("flac", "mov")
_SUSPECT_SHARE = 0.1  # One of the others seems to be cut off if this much of it is missing.
_MIN_GAP, _MAX_GAP = 0.1, 600  # A jump in a stream's times outside these seconds is rounding, or a new clock.
_REMEDY = "Give an audio or video file that a player can open"


class Recording:
    """It holds only the samples that have been asked for and not yet skipped. Close it when done."""

    def __init__(self, audio: Audio, max_seconds: float | None = None) -> None:
        self.position = 0  # So many samples have been skipped.
        self.seconds: float | None = None  # This is the length that the file states, until its end is read.
        self.lost_seconds = 0.0  # So much could not be decoded, or seems to be missing.
        self._max_seconds, self._held = max_seconds, np.zeros(0, np.float32)
        self._pieces = self._from_array(audio) if isinstance(audio, np.ndarray) else self._from_file(audio)

    def peek(self, count: int) -> Samples:
        """Return the next `count` samples, or as many as are left."""
        pieces, held = [self._held], len(self._held)
        while held < count:
            if (piece := next(self._pieces, None)) is None:
                self.seconds = (self.position + held) / RATE
                break
            pieces.append(piece)
            held += len(piece)
            self._require_short((self.position + held) / RATE)
        self._held = np.concatenate(pieces)
        if not self.position + held:
            raise InputError("The recording is empty. Give one that holds some sound.")
        if not np.abs(self._held).max(initial=0) < _MAX_LEVEL:  # NaN fails too.
            raise InputError(
                "The recording has samples far outside -1 to 1, or not numbers. Scale or remove them."
            )
        return self._held[:count]

    def skip(self, count: int) -> None:
        self._held, self.position = self._held[count:], self.position + count

    def close(self) -> None:
        self._pieces.close()

    def _require_short(self, seconds: float) -> None:
        if self._max_seconds is not None and seconds > self._max_seconds:
            raise SourceTooLongError(f"The recording is over the limit of {self._max_seconds:g} s. Split it.")

    def _from_array(self, array: NDArray[Any]) -> Generator[Samples, None, None]:
        if array.ndim == 2 and 0 < min(array.shape) <= _MAX_CHANNELS:
            array = array.T if array.shape[0] < array.shape[1] else array
        elif array.ndim != 1 and array.size:
            raise InputError(f"The array has the shape {array.shape}. Give [samples] or [samples, channels].")
        if array.dtype.kind != "f" and array.dtype != np.int16:
            raise InputError(f"The array holds {array.dtype}. Give floats or int16, at {RATE:,} Hz.")
        self.seconds, scale = array.size and len(array) / RATE, 2**-15 if array.dtype == np.int16 else 1
        self._require_short(self.seconds)
        for start in range(0, array.size and len(array), RATE):
            piece = array[start : start + RATE].astype(np.float32) * np.float32(scale)
            yield _mono(piece.reshape(len(piece), -1))

    def _from_file(self, audio: Any) -> Generator[Samples, None, None]:
        require_extra("speech")
        import av

        try:
            with ExitStack() as stack:
                # Given a name, FFmpeg would take it for a URL or a pattern if it looked like one.
                if isinstance(audio, str | os.PathLike):
                    audio = stack.enter_context(Path(audio).open("rb"))
                elif not (isinstance(audio, bytes) or hasattr(audio, "read")):
                    kind = type(audio).__name__
                    raise InputError(f"The recording is of type {kind}. Give a path, bytes or a NumPy array.")
                file = io.BytesIO(audio) if isinstance(audio, bytes) else audio
                readable = _Seekable(file) if getattr(file, "seekable", bool)() else file
                container = av.open(readable, "r", options=_OWN_BYTES_ONLY, metadata_errors="replace")
                yield from _resampled(self._frames(stack.enter_context(container)))
        except av.FFmpegError as error:
            raise InputError(
                f"The file is empty, damaged or not audio ({error.strerror}). {_REMEDY}."
            ) from error
        except InputError:
            raise
        except (OSError, ValueError) as error:  # The second is for a name that no file can have.
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"The file cannot be read: {cause}. Check its path.") from error

    def _frames(self, container: Any) -> Iterator[Any]:
        import av

        if (stream := container.streams.best("audio")) is None or stream.codec_context is None:
            raise InputError(f"The file has no sound that can be decoded. {_REMEDY}.")
        own = stream.duration and float(stream.duration * stream.time_base)
        origin, whole = ((time or 0) / av.time_base for time in (container.start_time, container.duration))
        stated = self.seconds = own or whole or None
        is_exact, seconds = container.format.name.startswith(_EXACT_FORMATS), 0.0
        self._require_short(stated if stated and is_exact else 0)
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames = []
                self.lost_seconds += float((packet.duration or 0) * (packet.time_base or 0))
            if self.lost_seconds > _MAX_LOST_SECONDS:
                raise InputError(f"The file is damaged near {seconds:.0f} s. Copy or convert it again.")
            for frame in frames:
                # Silence fills a gap, as where a call was muted, so that times stay true.
                gap = (frame.time or 0) - origin - seconds
                if _MIN_GAP < gap < (min(whole - seconds, _MAX_GAP) if whole else _MAX_GAP):
                    yield from _silence(gap)
                    seconds += gap
                seconds += frame.samples / frame.sample_rate
                yield frame
        if stated and (missing := stated - seconds) > _MAX_LOST_SECONDS:
            if is_exact:
                raise InputError(
                    f"The file is damaged: it has {seconds:.0f} of its {stated:.0f} s. Copy it again."
                )
            if missing > _SUSPECT_SHARE * stated and (own or not container.streams.video):
                self.lost_seconds += missing


class _Seekable:
    """A damaged file can make FFmpeg seek before its start. PyAV would print a traceback if that raised."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell
        self.name = str(getattr(file, "name", ""))  # Formats without a header are known by their suffix.

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def _silence(seconds: float) -> Iterator[Any]:
    import av

    for left in range(round(seconds * RATE), 0, -RATE):
        frame = av.AudioFrame.from_ndarray(np.zeros((1, min(left, RATE)), np.float32), "flt", "mono")
        frame.sample_rate = RATE
        yield frame


def _resampled(frames: Iterator[Any]) -> Iterator[Samples]:
    """Files that were joined may change their rate or channels midway, which takes a new resampler."""
    import av

    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)
        for frame in chain(alike, [None]):  # None flushes it.
            for piece in resampler.resample(frame):
                yield _mono(piece.to_ndarray().reshape(piece.samples, -1))


def _mono(channels: NDArray[Any]) -> Samples:
    """Average [samples, channels]. If they cancel, as when one is wired the wrong way, take the loudest."""
    mean: Samples = channels.mean(1)
    peaks = np.abs(channels).max(0)
    return channels[:, peaks.argmax()] if np.abs(mean).max() < _CANCELLED * peaks.mean() else mean
