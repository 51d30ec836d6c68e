"""`--resume`: keeping the records of an output, once they are known to answer this job's inputs."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from itertools import chain

from blockdraft.errors import FileError
from blockdraft.files.decoding import Decode
from blockdraft.files.job_settings import JobSettings
from blockdraft.files.journal import Entry, Journal
from blockdraft.files.json_rows import parse_object
from blockdraft.files.layout import JsonLines, Record, whole_lines
from blockdraft.files.old_journals import migrated, version_1_line
from blockdraft.files.output import Output
from blockdraft.results import Result
from blockdraft.text.sentences import has_words

logger = logging.getLogger(__name__)

_SPOT_CHECKS = 8  # This many records are decoded again if there are no checksums.


def kept_records(output: Output, settings: JobSettings, decode: Decode) -> Iterator[tuple[Record, bool]]:
    """Take from the layout each record that has its output already, with whether it failed."""
    if (journal := output.journal) is None:
        return
    output.stream.seek(0)
    if not output.preamble.startswith(start := output.stream.read(len(output.preamble))):
        raise _refusal(output, "its header is not the input's")
    unproven, is_edited = deque[tuple[Record, bytes]](maxlen=_SPOT_CHECKS), False
    size = os.fstat(output.stream.fileno()).st_size
    for written in (whole_lines if output.as_json else output.layout.split_output)(output.stream):
        if not output.kept:
            _require_same_settings(output, journal, settings)
        stored = None
        if journal.stored_settings is not None and (stored := journal.next_stored()) is None:
            break  # after a power cut; the rest is decoded again
        if (record := next(output.layout.records, None)) is None:
            raise _refusal(output, "it is longer than the input")
        if stored is None:
            failed = _shows_failure(output, record, written)
            unproven += [(record, written)] * (has_words(record.text) and not failed)
        else:
            entry = Entry.of(record, written, failed=(failed := stored.status == "failed"))
            if entry.input != stored.input:
                raise _refusal(
                    output, f"line {record.number:,} of the input is not the one that was answered"
                )
            is_last = (output.kept or len(start)) + len(written) == size
            if entry.output != stored.output and is_last and _is_torn(output, record, written, decode):
                output.layout.records = chain([record], output.layout.records)
                break
            is_edited = entry.output != stored.output
        journal.add(Entry.of(record, written, failed=failed))
        output.kept = (output.kept or len(start)) + len(written)
        yield record, failed
    # Corrections to earlier records are the user's to make, if the last shows that none has moved.
    if is_edited:
        raise _refusal(output, "its last record is not the one that was written")
    if unproven:
        _spot_check(output, list(unproven), decode)


def _require_same_settings(output: Output, journal: Journal, settings: JobSettings) -> None:
    if journal.stored_settings is not None:
        if name := settings.difference(migrated(journal.stored_settings)):
            raise _refusal(output, f"it was begun with another model, input or flags (the {name} differs)")
    elif journal.stored_line not in ("", version_1_line(settings)):
        raise _refusal(output, "it was begun with another model, input or flags")


def _spot_check(output: Output, kept: list[tuple[Record, bytes]], decode: Decode) -> None:
    """Decode the last records again. A few may differ, since in low precision the batch can matter."""
    same = sum(
        _answer_in(output, output.render(*answer)) == _answer_in(output, written)
        for answer, (_, written) in zip(decode(record for record, _ in kept), kept, strict=True)
    )
    if 2 * same <= len(kept):
        raise _refusal(
            output, "its last records are not what this model and these flags give for their inputs"
        )
    logger.warning(
        "%s has no checksums of its input, so only its last %d records were checked. "
        "If earlier lines of the input have changed, run the job again without --resume.",
        output.name,
        len(kept),
    )


def _json_row(output: Output, written: bytes) -> dict[str, object] | None:
    is_json = output.as_json or isinstance(output.layout, JsonLines)
    return parse_object(written.decode(errors="replace")) if is_json else None


def _answer_in(output: Output, written: bytes) -> object:
    row = _json_row(output, written)
    return written if row is None else row.get("text" if output.as_json else output.field)


def _shows_failure(output: Output, record: Record, written: bytes) -> bool:
    if (row := _json_row(output, written)) is not None:
        return "error" in row
    is_blank = written == output.render(record, Result(finish_reason="error"))
    return record.error is not None or (is_blank and has_words(record.text))


def _is_torn(output: Output, record: Record, written: bytes, decode: Decode) -> bool:
    """A last record that was cut at one of its own line ends looks whole, until it is decoded again."""
    [answer] = decode(iter([record]))
    return (whole := output.render(*answer)) != written and whole.startswith(written)


def _refusal(output: Output, cause: str) -> FileError:
    return FileError(
        f"Cannot resume {output.name}: {cause}. Repeat the first command, or leave out --resume."
    )
