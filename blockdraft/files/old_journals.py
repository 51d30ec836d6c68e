"""The journals that earlier releases wrote. No other module knows how they differ from today's."""

from pathlib import Path

from blockdraft.files.job_settings import JobSettings

# The options that could vary in version 1, in the order in which it lists them.
_VERSION_1_OPTIONS = (
    *("drafter", "block_size", "beta", "tau", "preset", "max_new_tokens", "min_new_tokens", "source_lang"),
    *("target_lang", "truncate", "split_sentences", "pretokenized"),
)
_VERSION_1_CONSTANTS = "batch_size=1, batch_tokens=1, num_beams=1, do_sample=False, temperature=0.0"


def version_1_line(job: JobSettings) -> str | None:
    """Return the whole journal that `db0732e` wrote for this job, or None if it could not have run the job.

    Version 1 is one line of settings in Python's syntax, with no entries.
    """
    if (job.source and not job.source.is_by_line) or job.changed_options().keys() - _VERSION_1_OPTIONS:
        return None
    options = job.effective_options()
    listed = ", ".join(f"{name}={getattr(options, name)!a}" for name in _VERSION_1_OPTIONS)
    source = job.source and (_absolute(job.source.path), job.source.field)
    loading = [job.loading[name] for name in ("precision", "task", "prefix")]
    output = job.output.field, job.output.as_json
    model = _absolute(job.model)
    return f"[{model!a}, {source!a}, Options({listed}, {_VERSION_1_CONSTANTS}), {loading!a}, {output!a}]"


def migrated(stored: dict[str, object]) -> dict[str, object]:
    """Return settings of version 2 without `--do-sample`, by which `554a935` meant a temperature of 1."""
    settings = dict(stored)
    if settings.pop("--do-sample", False):
        settings.setdefault("--temperature", 1.0)
    return settings


def _absolute(path: str) -> str:
    return str(Path(path).resolve()) if Path(path).exists() else path
