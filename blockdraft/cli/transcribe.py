import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import click

from blockdraft.cli.flags import Loader, decoding_flags, ray_flags
from blockdraft.cli.help import Command
from blockdraft.extras import require_extra
from blockdraft.files.recordings import list_recordings
from blockdraft.files.transcripts import TranscriptWriter, in_order
from blockdraft.options import TEXT_OPTIONS, Options
from blockdraft.results import TranscriptChunk

logger = logging.getLogger(__name__)

_FORMATS = ("txt", "srt", "vtt", "json")
_BAR = "{l_bar}{bar}| {n:,.0f}/{total:,.0f} {unit} [{elapsed}<{remaining}]"

_Chunks = Iterator[tuple[int, TranscriptChunk]]


@click.command(cls=Command)
@click.argument("model")
@click.argument("audio", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    default="-",
    metavar="PATH",
    help="Write to this file, or to a file each in this folder.",
)
@click.option("--overwrite", is_flag=True, help="Allow -o to replace files that are not empty.")
@click.option(
    "--format",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="Write this format. The default is the one that -o names, or else txt.",
)
@decoding_flags(without=TEXT_OPTIONS)
@ray_flags
def transcribe(
    model: str,
    audio: tuple[str, ...],
    output: str,
    overwrite: bool,
    format: str | None,
    replicas: int | None,
    ray_address: str | None,
    options: Options,
    load: Loader,
) -> None:
    """Turn speech in audio or video files into text or subtitles.

    MODEL is a Whisper bundle or checkpoint. AUDIO is files, folders, or - for standard input. In txt and
    json, line N answers recording N. If one fails, the others go on, and the exit status is 1.

    \b
    blockdraft transcribe openai/whisper-small interview.mp3
    blockdraft transcribe openai/whisper-small talk.mp4 -o talk.srt --prompt "Kubernetes, etcd"
    blockdraft transcribe openai/whisper-small calls/ -o texts/ --precision int8
    """
    require_extra("speech", *["ray"] * bool(replicas))
    named = Path(output).suffix.lower().removeprefix(".").replace("jsonl", "json")
    format, recordings = format or (named if named in _FORMATS else "txt"), list_recordings(audio)
    if replicas and "-" in audio:
        raise click.UsageError("Ray's replicas cannot read standard input. Save it to a file.")
    with ExitStack() as stack:
        writer = stack.enter_context(
            closing(TranscriptWriter(recordings, output, format, overwrite=overwrite))
        )
        if replicas:
            from blockdraft.serving.ray_cluster import Replica, cluster
            from blockdraft.serving.ray_data import transcribe_on_ray

            stack.enter_context(cluster(ray_address))
            results = transcribe_on_ray(Replica(model, **load.flags), recordings, options, replicas)
            chunks: _Chunks = enumerate(
                TranscriptChunk(each.text, each.segments, each.duration, each.duration, result=each)
                for each in results
            )
        else:
            sources = [sys.stdin.buffer if str(path) == "-" else path for path in recordings]
            chunks = stack.enter_context(load(model)).transcribe_iter(sources, options)
        started, seconds, failed = time.perf_counter(), 0.0, 0
        # A bar would be in the way of a person who reads the output.
        is_shown = sys.stderr.isatty() and not (output == "-" and sys.stdout.isatty())
        for index, chunk in _with_bar(in_order(chunks), len(recordings)) if is_shown else in_order(chunks):
            writer.write(index, chunk)
            if result := chunk.result:
                for message in dict.fromkeys(filter(None, [*result.warnings, result.error])):
                    logger.warning("%s: %s", recordings[index], message)
                seconds, failed = seconds + result.duration, failed + bool(result.error)
    taken = time.perf_counter() - started
    logger.info(
        "%s s of sound in %.1f s. Recordings: %d, failed: %d.",
        f"{seconds:,.0f}",
        taken,
        len(recordings),
        failed,
    )
    if failed:
        sys.exit(1)


def _with_bar(chunks: _Chunks, count: int) -> _Chunks:
    """It counts the seconds of a single recording, and otherwise the recordings."""
    from tqdm import tqdm

    with tqdm(total=count, unit="recordings" if count > 1 else "s", bar_format=_BAR, leave=False) as bar:
        for index, chunk in chunks:
            length = max(chunk.duration or 0, chunk.seconds, 1e-9)
            bar.total, bar.n = (
                (count, index + chunk.seconds / length) if count > 1 else (length, chunk.seconds)
            )
            bar.clear()
            yield index, chunk
            bar.refresh()
