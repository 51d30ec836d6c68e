"""`--resume`: keeping the records of an output, once they are known to answer this job's inputs."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from itertools import chain

from blockdraft.errors import FileError
from blockdraft.files.decoding import Decode
from blockdraft.files.job_settings import JobSettings
from blockdraft.files.journal import ENGINE, Entry, Journal
from blockdraft.files.json_rows import parse_object
from blockdraft.files.layout import JsonLines, Record, whole_lines
from blockdraft.files.old_journals import migrated, version_1_line
from blockdraft.files.output import Output
from blockdraft.results import Result
from blockdraft.text.sentences import has_words

logger = logging.getLogger(__name__)

_SPOT_CHECKS = 8  # This many records are decoded again if there are no checksums.
_MAX_TORN_BYTES = 1 << 27  # This is more than any record has.
_REMOVE = "Move that text to another file"
_TIMING = b', "verifier_passes": '


def kept_records(output: Output, settings: JobSettings, decode: Decode) -> Iterator[tuple[Record, bool]]:
    """Take from the layout each record that has its output already, with whether it failed."""
    if (journal := output.journal) is None:
        return
    output.stream.seek(0)
    if not output.preamble.startswith(start := output.stream.read(len(output.preamble))):
        raise _refusal(output, "its header is not the input's")
    unproven, is_edited, is_torn = deque[tuple[Record, bytes]](maxlen=_SPOT_CHECKS), False, False
    size, has_checksums = os.fstat(output.stream.fileno()).st_size, journal.stored_settings is not None
    for written in (whole_lines if output.as_json else output.layout.split_output)(output.stream):
        if not output.kept:
            _require_same_settings(output, journal, settings)
        stored = journal.next_stored() if has_checksums else None  # A power cut may have lost the last.
        if (record := next(output.layout.records, None)) is None:
            raise _refusal(output, "it is longer than the input")
        if stored is None:
            failed = _shows_failure(output, record, written)
            unproven += [(record, written)] * (has_checksums or (has_words(record.text) and not failed))
        else:
            entry = Entry.of(record, written, failed=(failed := stored.status == "failed"))
            if entry.input != stored.input:
                raise _refusal(
                    output, f"line {record.number:,} of the input is not the one that was answered"
                )
            # A last record that was cut at one of its own line ends looks whole, until it is decoded again.
            is_last = (output.kept or len(start)) + len(written) == size and not output.as_json
            if entry.output != stored.output and is_last and _starts_output(output, record, written, decode):
                output.layout.records, is_torn = chain([record], output.layout.records), True
                break
            is_edited = entry.output != stored.output
        journal.add(Entry.of(record, written, failed=failed))
        output.kept = (output.kept or len(start)) + len(written)
        yield record, failed
    # Corrections to earlier records are the user's to make, if the last shows that none has moved.
    if is_edited:
        raise _refusal(output, "its last record is not the one that was written")
    if unproven:
        _spot_check(output, list(unproven), decode, has_checksums=has_checksums)
    output.stream.seek(output.kept or len(start))
    if output.stream.tell() < size:
        if not is_torn:
            _require_torn(output, journal, settings, decode)
        logger.warning("The last record of %s is incomplete, so it is written again.", output.name)


def _require_same_settings(output: Output, journal: Journal, settings: JobSettings) -> None:
    if journal.stored_settings is not None:
        if name := settings.difference(migrated(journal.stored_settings)):
            raise _refusal(output, f"it was begun with another model, input or flags (the {name} differs)")
    elif journal.stored_line not in ("", version_1_line(settings)):
        raise _refusal(output, "it was begun with another model, input or flags")
    if settings.precision != "fp32" and (journal.stored_settings or {}).get(ENGINE) != settings.engine:
        logger.warning(
            "%s may have been begun on another engine, which rounds %s differently, so a few outputs may "
            "differ from those of one run. To avoid that, start again with --overwrite.",
            output.name,
            settings.precision,
        )


def _require_torn(output: Output, journal: Journal, settings: JobSettings, decode: Decode) -> None:
    """What follows the last whole record is dropped only if it is the start of the next one."""
    rest = output.stream.read(_MAX_TORN_BYTES).rstrip(b"\0")  # A power cut can leave zeros.
    if (record := next(output.layout.records, None)) is None:
        raise _refusal(output, "it is longer than the input")
    output.layout.records = chain([record], output.layout.records)
    if settings.options.samples and settings.options.seed is None:  # Such an output cannot be made again.
        is_ours = journal.stored_settings is not None and journal.next_stored() is not None
    else:
        is_ours = _starts_output(output, record, rest, decode)
    if not is_ours:
        raise _refusal(output, "it ends in an unfinished line that this job did not write", _REMOVE)


def _spot_check(
    output: Output, kept: list[tuple[Record, bytes]], decode: Decode, *, has_checksums: bool
) -> None:
    """Decode the last records again. A few may differ, since in low precision the batch can matter.

    None may if they lie past the journal's end, since they may then have been added by hand.
    """
    same = sum(
        _answer_in(output, output.render(*answer)) == _answer_in(output, written)
        for answer, (_, written) in zip(decode(record for record, _ in kept), kept, strict=True)
    )
    if has_checksums:
        if same < len(kept):
            raise _refusal(output, "it ends in lines that this job did not write", _REMOVE)
        return
    if 2 * same <= len(kept):
        raise _refusal(
            output, "its last records are not what this model and these flags give for their inputs"
        )
    logger.warning(
        "%s has no checksums of its input, so only its last %d records were checked. "
        "If earlier lines of the input have changed, run the job again with --overwrite.",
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


def _starts_output(output: Output, record: Record, written: bytes, decode: Decode) -> bool:
    """Tell whether these bytes are the start of the record's output, which is decoded again."""
    [answer] = decode(iter([record]))
    whole = output.render(*answer)
    if output.as_json:  # What follows the output differs from run to run.
        written = written.partition(_TIMING)[0]
    return whole.startswith(written)


def _refusal(output: Output, cause: str, remedy: str = "Repeat the first command") -> FileError:
    return FileError(f"Cannot resume {output.name}: {cause}. {remedy}, or start again with --overwrite.")
