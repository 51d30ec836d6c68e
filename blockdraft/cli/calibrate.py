import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from blockdraft.cli.flags import checkpoint_flag, paired_source, reading_flags, shared_flags
from blockdraft.cli.help import Command, Section
from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.output import check_destination
from blockdraft.options import Options

if TYPE_CHECKING:
    from blockdraft.calibration import Findings

logger = logging.getLogger(__name__)

_DECODING: tuple[str, ...] = (
    "source_lang",
    "target_lang",
    "max_new_tokens",
    "min_new_tokens",
    "pretokenized",
)
_DECODING += ("language", "translate", "prompt")


@click.command(cls=Command)
@click.argument("bundle")
@click.option(
    "--samples",
    required=True,
    metavar="PATH",
    help="Measure on this file of typical inputs, or for Whisper, this folder or table of recordings.",
)
@click.option("--references", metavar="FILE", help="Score against this file of a good output for each input.")
@click.option("--precision", help="Measure these of fp32,fp16,int8,int8-qdq, and add any that are missing.")
@click.option("--minutes", type=float, help="Aim to take this long. The default is 3.5; a search adds half.")
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), help="Write an HTML report to this file."
)
@click.option("--overwrite", is_flag=True, help="Allow --report to replace a file that is not empty.")
@click.option("--json", "as_json", is_flag=True, help="Write JSON instead of tables.")
@reading_flags
@Section.FILES.option(
    "--reference-field", metavar="NAME", help="Read references from this field of --references or --samples."
)
@Section.PRESETS.option(
    "--max-quality-loss",
    type=float,
    help="Store the fastest preset that loses at most this many points.",
)
@Section.PRESETS.option(
    "--metric",
    type=click.Choice(["bleu", "chrf", "rouge", "wer"]),
    help="Judge a preset by this metric. The default is chrf, or rouge for summaries and wer for speech.",
)
@Section.PRESETS.option("--preset", metavar="NAME", help="Store the preset under this name instead of fast.")
@checkpoint_flag
@shared_flags(*_DECODING, "backend", "threads", "engine_dir", "device_index")
def calibrate(
    bundle: str,
    samples: str,
    references: str | None,
    reading: InputFile,
    reference_field: str | None,
    report: Path | None,
    overwrite: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Tune a bundle's precisions and drafting to your inputs and this machine.

    \b
    blockdraft calibrate en-de --samples sentences.txt --precision fp32,int8 --report report.html
    blockdraft calibrate whisper --samples recordings --precision fp32,int8
    """
    source = replace(reading, path=samples)
    paired = paired_source(source, references, reference_field)
    if report is not None:
        check_destination(str(report), [source, paired])
        if not overwrite and report.is_file() and report.stat().st_size:
            raise FileError(f"{report} is not empty. Choose another file, or give --overwrite to replace it.")
    if flags["preset"] is not None and flags["max_quality_loss"] is None:
        raise click.UsageError("--preset names the result of a search. Give --max-quality-loss too.")
    from blockdraft.calibration import CalibrationOptions, calibrate_bundle  # This imports torch.
    from blockdraft.calibration.tables import all_tables

    def write_report(findings: "Findings") -> None:
        if report is not None:
            from blockdraft.calibration.report import render_report

            report.write_text(render_report(findings), "utf-8", errors="replace")

    decoding = Options(**{name: flags.pop(name) for name in _DECODING})
    options = CalibrationOptions(
        decoding=decoding, **{name: value for name, value in flags.items() if value is not None}
    )
    findings = calibrate_bundle(bundle, source, paired, options, before_publishing=write_report)
    click.echo(
        msgspec.json.encode(findings).decode() if as_json else "\n\n".join(map(str, all_tables(findings)))
    )
    logger.info("Wrote %s after %.0f s", bundle, findings.seconds)
