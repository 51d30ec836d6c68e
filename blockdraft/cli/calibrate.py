import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from blockdraft.cli.flags import engine_dir_flag, paired_source, reading_flags
from blockdraft.engines.names import BACKENDS
from blockdraft.files.input_file import InputFile
from blockdraft.options import Options

if TYPE_CHECKING:
    from blockdraft.calibration import Findings

logger = logging.getLogger(__name__)

_DECODING = ("source_lang", "target_lang", "max_new_tokens", "min_new_tokens", "pretokenized")


@click.command()
@click.argument("bundle")
@click.option("--samples", required=True, metavar="FILE", help="Text like your inputs.")
@click.option("--references", metavar="FILE", help="A good output for each, to score against.")
@reading_flags
@click.option("--reference-field", metavar="NAME", help="In --references, or else in --samples.")
@click.option(
    "--precision", help="Any of fp32,fp16,int8,int8-qdq, added if missing.  [default: the bundle's]"
)
@click.option(
    "--max-quality-loss", type=float, metavar="POINTS", help="Search beta and tau, and store a preset."
)
@click.option(
    "--metric", type=click.Choice(["bleu", "chrf", "rouge"]), help="[default: chrf; for summaries, rouge]"
)
@click.option("--preset", metavar="NAME", help="For the preset.  [default: fast]")
@click.option("--minutes", type=float, help="Time to aim for; a search adds half.  [default: 3.5]")
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.html", help="Write a page."
)
@click.option("--json", "as_json", is_flag=True, help="Write JSON instead of tables.")
@click.option("--checkpoint", help="[default: the one that the bundle was exported from]")
@click.option("--source-lang", metavar="CODE", help="For multilingual models.")
@click.option("--target-lang", metavar="CODE", help="For multilingual models.")
@click.option("--max-new-tokens", type=int, help="[default: the checkpoint's]")
@click.option("--min-new-tokens", type=int, help="[default: the checkpoint's]")
@click.option("--pretokenized", is_flag=True, help="fairseq: the text is split into words already.")
@click.option("--backend", type=click.Choice(BACKENDS), help="To time.  [default: auto]")
@engine_dir_flag
@click.option("--threads", type=click.IntRange(min=1), help="[default: the cores available]")
def calibrate(
    bundle: str,
    samples: str,
    references: str | None,
    reading: InputFile,
    reference_field: str | None,
    report: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure precision and decoding settings on your text and this machine, and store them in the bundle.

    \b
    blockdraft calibrate en-de --samples sentences.txt --precision fp32,int8 --report report.html
    """
    if report is not None and not os.access(report if report.exists() else report.parent, os.W_OK):
        raise click.UsageError(f"--report {report} cannot be written. Choose a folder that exists.")
    if report is not None and report.resolve() in (
        Path(path).resolve() for path in (samples, references) if path
    ):
        raise click.UsageError(f"--report {report} would overwrite an input. Choose another file.")
    if flags["preset"] is not None and flags["max_quality_loss"] is None:
        raise click.UsageError("--preset names the result of a search. Give --max-quality-loss too.")
    from blockdraft.calibration import CalibrationOptions, calibrate_bundle  # imports torch
    from blockdraft.calibration.tables import all_tables

    def write_report(findings: "Findings") -> None:
        if report is not None:
            from blockdraft.calibration.report import render_report

            report.write_text(render_report(findings), "utf-8", errors="replace")

    decoding = Options(**{name: flags.pop(name) for name in _DECODING})
    options = CalibrationOptions(
        decoding=decoding, **{name: value for name, value in flags.items() if value is not None}
    )
    source = replace(reading, path=samples)
    paired = paired_source(source, references, reference_field)
    findings = calibrate_bundle(bundle, source, paired, options, before_publishing=write_report)
    click.echo(
        msgspec.json.encode(findings).decode() if as_json else "\n\n".join(map(str, all_tables(findings)))
    )
    logger.info("Wrote %s after %.0f s", bundle, findings.seconds)
