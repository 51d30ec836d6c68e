"""Writing transcripts as they are made: all to one stream, or each to a file of its own."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.json_rows import dump_object
from blockdraft.files.layout import as_utf8
from blockdraft.files.output import check_destination
from blockdraft.files.recordings import is_recording
from blockdraft.results import TranscriptChunk
from blockdraft.speech.subtitles import HEADERS, cue


class TranscriptWriter:
    """A file is opened by its first content, so a recording that fails at once spares what it holds."""

    def __init__(self, recordings: list[Path], output: str, format: str, *, overwrite: bool) -> None:
        self._recordings, self._format = recordings, format
        self._is_folder = output.endswith(("/", os.sep)) or (output != "-" and Path(output).is_dir())
        if format in HEADERS and len(recordings) > 1:
            if output == "-" or Path(output).suffix.lower() == f".{format}":
                raise FileError(f"Each recording needs its own .{format} file. Give -o a folder.")
            self._is_folder = True
        self._paths = _in_folder(recordings, Path(output), format) if self._is_folder else [output]
        inputs = [InputFile(str(path)) for path in recordings]
        for path in self._paths:
            if path != "-" and is_recording(Path(path)):
                raise FileError(f"{path} is named like a recording. Choose another file for the text.")
            if self._is_folder:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            check_destination(path, [] if self._is_folder else inputs)
            if not overwrite and path != "-" and Path(path).is_file() and Path(path).stat().st_size:
                raise FileError(f"{path} is not empty. Give --overwrite to replace it.")
        self._cues = 0
        self._stream: BinaryIO | None = None

    def write(self, index: int, chunk: TranscriptChunk) -> None:
        """Take the chunks of one recording after another."""
        result, content = chunk.result, ""
        if self._format == "txt":
            # The full stop is there only so that a final line break becomes a space too.
            content = " ".join(f"{chunk.text}.".splitlines())[:-1] + "\n" * bool(result)
        elif self._format in HEADERS:
            numbered = enumerate(chunk.segments, self._cues + 1)
            content = "".join(cue(segment, number, self._format) for number, segment in numbered)
            self._cues = 0 if result else self._cues + len(chunk.segments)
        elif result:
            content = dump_object({"file": str(self._recordings[index])} | result.to_row()) + "\n"
        is_alone = self._is_folder or len(self._recordings) == 1
        path = self._paths[index if self._is_folder else 0]
        is_spared = result and result.error and is_alone and path != "-"
        if self._stream is None and (content or result) and not is_spared:
            self._stream = sys.stdout.buffer if path == "-" else Path(path).open("wb")  # noqa: SIM115
            content = HEADERS.get(self._format, "") + content
        if self._stream:
            self._stream.write(as_utf8(content))
            self._stream.flush()
        if result and self._is_folder:
            self.close()

    def close(self) -> None:
        if self._stream and self._paths != ["-"]:
            self._stream.close()
        self._stream = None


def in_order(chunks: Iterable[tuple[int, TranscriptChunk]]) -> Iterator[tuple[int, TranscriptChunk]]:
    """Hold back the chunks of a recording until those before it are complete."""
    held, current = defaultdict[int, list[TranscriptChunk]](list), 0
    for index, chunk in chunks:
        held[index].append(chunk)
        while ready := held.pop(current, None):
            yield from ((current, each) for each in ready)
            current += bool(ready[-1].result)


def _in_folder(recordings: list[Path], folder: Path, format: str) -> list[str]:
    """Mirror the recordings' own folders. Those that differ only in their suffix keep it."""
    absolute = [Path(os.path.abspath(path)) for path in recordings]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in absolute])
    stems = Counter(str(path.with_suffix("")).lower() for path in absolute)
    names = (
        path if stems[str(path.with_suffix("")).lower()] > 1 else path.with_suffix("") for path in absolute
    )
    return [f"{folder / name.relative_to(root)}.{format}" for name in names]
