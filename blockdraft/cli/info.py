from collections.abc import Iterator

import click
import msgspec

from blockdraft.bundle.manifest import Manifest, changed_fields

_POSITIONS_A_SECOND = 50
_MAX_LISTED = 16  # A longer list is only counted, and `--json` has it.


@click.command()
@click.argument("bundle")
@click.option("--json", "as_json", is_flag=True, help="Write the whole manifest.")
def info(bundle: str, as_json: bool) -> None:
    """Describe a bundle, after checking that its files are intact.

    \b
    blockdraft info en-de
    """
    from blockdraft.bundle.folder import Bundle  # This imports numpy.
    from blockdraft.bundle.formats import is_current

    opened = Bundle.open(bundle)
    for file in opened.manifest.files():
        opened.verified(file)
    if as_json:
        click.echo(msgspec.json.encode(opened.manifest).decode())
        return
    for label, value in _describe(opened.manifest):
        click.echo(f"{label + ':':12}{value}")
    if not is_current(opened.manifest):
        click.echo(
            f"For the fused CPU engine, beams, sampling, tasks and GPU probes, run: {opened.upgrade_command}",
            err=True,
        )


def _brief(value: object) -> str:
    if isinstance(value, tuple) and len(value) > _MAX_LISTED:
        return f"({len(value)} entries)"
    return msgspec.json.encode(value).decode()


def _describe(manifest: Manifest) -> Iterator[tuple[str, str]]:
    origin, model, text = manifest.origin, manifest.model, manifest.text
    yield "Checkpoint", origin.name + (f" at {origin.revision[:12]}" if origin.revision else "")
    layers = f"{model.encoder_layers} encoder and {model.decoder_layers} decoder layers"
    yield "Model", f"{model.family}, {model.parameters:,} parameters, {layers}"
    yield "Purpose", str(manifest.purpose)
    if origin.task:
        yield "Task", origin.task
    if others := [name for name in manifest.tasks if name != origin.task]:
        yield "For --task", " ".join(others)
    if text.prefix:
        yield "Prefix", repr(text.prefix)
    if speech := manifest.speech:
        window = f"{model.max_source_tokens / _POSITIONS_A_SECOND:g} s"
        yield "Source", f"windows of {window}, as {speech.mel_bins} mel bins"
        yield "Languages", " ".join(sorted(speech.languages)) or "en"
        if speech.languages:
            task = "translate" if speech.translates else "transcribe"
            yield "Defaults", f"language {speech.default_language or 'detected'}, task {task}"
    else:
        yield "Source", f"at most {model.max_source_tokens} tokens"
    rules = changed_fields(manifest.rules).items()
    yield "Rules", ", ".join(f"{key} {_brief(value)}" for key, value in rules)
    if manifest.search.advice:
        yield "Search", manifest.search.advice
    if languages := text.languages:
        yield "Languages", " ".join(sorted(languages.tokens))
        yield (
            "Defaults",
            f"source {languages.default_source or 'none'}, target {languages.default_target or 'none'}",
        )
    if drafter := manifest.drafter:
        figure = drafter.held_out_tokens_per_pass
        measured = (
            f", {figure:.2f} tokens a pass on held-out {'speech' if speech else 'text'}" if figure else ""
        )
        yield "Drafter", f"{drafter.kind}, {drafter.name}, {drafter.parameters:,} parameters{measured}"
    yield "Precisions", ", ".join(manifest.precisions)
    for precision, tuning in manifest.calibration.tunings.items():
        kept = f"{len(tuning.unquantised)} products unquantised, {len(tuning.fp32_sites)} more in FP32"
        yield "Tuning", f"{precision}: {kept}"
    for setup, _ in manifest.calibration.costs:
        yield "Costs", str(setup)
    for name, preset in manifest.calibration.presets.items():
        loss = f"{preset.metric} loss {preset.loss:.2f} of {preset.budget:g} allowed"
        yield "Preset", f"{name}: beta {preset.beta}, tau {preset.tau:g}, {preset.setup.precision}, {loss}"
    yield "Size", f"{sum(file.size for file in manifest.files()) / 1e6:,.1f} MB"
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    yield "Format", f"{manifest.format_version}, written by {versions}"
