"""The journals that earlier releases wrote. No other module knows how they differ from today's.

Before version 3, every job was raw, and read any file without fields as plain text.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from blockdraft.files.input_file import InputFile
from blockdraft.files.job_settings import JobSettings
from blockdraft.files.journal import CARRIED_OVER, JOURNAL_VERSION, VERSION, journal_path
from blockdraft.files.json_rows import parse_object

# The options that could vary in version 1, in the order in which it lists them.
_VERSION_1_OPTIONS = (
    *("drafter", "block_size", "beta", "tau", "preset", "max_new_tokens", "min_new_tokens", "source_lang"),
    *("target_lang", "truncate", "split_sentences", "pretokenized"),
)
_VERSION_1_CONSTANTS = "batch_size=1, batch_tokens=1, num_beams=1, do_sample=False, temperature=0.0"


def is_carried_over(output: Path) -> bool:
    """Tell whether an output has records of a job that was begun before version 3, and perhaps resumed."""
    with suppress(OSError), journal_path(output.resolve()).open("rb") as journal, output.open("rb") as kept:
        line = journal.readline().decode(errors="replace")
        stored = parse_object(line) or {}
        is_earlier = line.startswith("[") or stored.get(VERSION) == 2 or CARRIED_OVER in stored
        return is_earlier and kept.readline().endswith(b"\n")
    return False


def as_first_read(source: InputFile) -> InputFile:
    """Return the source as a job that is carried over reads it."""
    if source.is_plain_text or (source.is_document and source.format is None):
        return replace(source, format="text", unit=source.unit or "line")
    return source


def version_1_line(job: JobSettings) -> str | None:
    """Return the whole journal that `db0732e` wrote for this job, or None if it could not have run the job.

    Version 1 is one line of settings in Python's syntax, with no entries.
    """
    if job.source and (job.source.is_document or not job.source.is_by_line):
        return None
    if job.changed_options().keys() - {*_VERSION_1_OPTIONS, "raw"}:
        return None
    options = replace(job.effective_options(), split_sentences=bool(job.options.split_sentences))
    listed = ", ".join(f"{name}={getattr(options, name)!a}" for name in _VERSION_1_OPTIONS)
    source = job.source and (_absolute(job.source.path), job.source.field)
    loading = [job.loading[name] for name in ("precision", "task", "prefix")]
    output = job.output.field, job.output.as_json
    model = _absolute(job.model)
    return f"[{model!a}, {source!a}, Options({listed}, {_VERSION_1_CONSTANTS}), {loading!a}, {output!a}]"


def migrated(stored: dict[str, object]) -> dict[str, object]:
    """Return settings in today's terms. By `--do-sample`, `554a935` meant a temperature of 1."""
    settings = dict(stored)
    if settings.get(VERSION) == 2:
        settings |= {VERSION: JOURNAL_VERSION, CARRIED_OVER: "earlier", "--raw": True}
    if settings.pop("--do-sample", False):
        settings.setdefault("--temperature", 1.0)
    return settings


def _absolute(path: str) -> str:
    return str(Path(path).resolve()) if Path(path).exists() else path
