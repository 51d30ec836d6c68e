"""All that a job's output depends on, besides its records. What affects only speed is left out."""

import codecs
import json
from dataclasses import dataclass, fields, replace
from typing import Any

import msgspec
import xxhash

from blockdraft.bundle.manifest import Manifest, changed_fields
from blockdraft.errors import as_flag
from blockdraft.files.input_file import InputFile
from blockdraft.files.journal import CARRIED_OVER, ENGINE, JOURNAL_VERSION, VERSION
from blockdraft.files.output import Output
from blockdraft.options import Options


@dataclass(frozen=True)
class JobSettings:
    model: str
    manifest: Manifest
    precision: str
    engine: str | None  # It is unknown behind Ray.
    loading: dict[str, Any]  # the flags
    options: Options
    source: InputFile | None
    output: Output
    is_carried_over: bool  # whether a release with other defaults began the job

    def stored(self) -> dict[str, object]:
        """Return the settings by their names in messages. Defaults are left out, so old jobs still fit."""
        source = self.source or InputFile("-")
        flags = self.changed_options() | {
            "precision": self.precision,
            "field": source.field and source.field.strip().casefold(),
            "encoding": codecs.lookup(source.encoding or "utf-8").name,
            "format": self.output.layout.format,
            "output_field": self.output.field,
            "json": self.output.as_json,
        }
        flags |= {} if source.is_by_line else {"unit": source.unit}
        identity = {VERSION: JOURNAL_VERSION, "model": self._model_checksum(), ENGINE: self.engine}
        identity |= {CARRIED_OVER: "earlier"} if self.is_carried_over else {}
        return identity | {as_flag(name): value for name, value in flags.items()}

    def difference(self, stored: dict[str, object]) -> str | None:
        """Return the name of the first setting that differs, if any does."""
        ours = json.loads(json.dumps(self.stored())) | {ENGINE: stored.get(ENGINE)}
        return next((name for name in ours | stored if ours.get(name) != stored.get(name)), None)

    def effective_options(self) -> Options:
        """Return the options, with defaults in place of those that cannot change the output."""
        options = replace(self.options, batch_size=Options.batch_size, batch_tokens=Options.batch_tokens)
        if options.raw:
            options = replace(
                options, split_sentences=options.split_sentences or None, protect=options.protect or None
            )
        return replace(options, drafter="auto", block_size=None) if options.beta == 1 else options

    def changed_options(self) -> dict[str, object]:
        options = self.effective_options()
        values = ((field, getattr(options, field.name)) for field in fields(options))
        return {field.name: value for field, value in values if value != field.default}

    def _model_checksum(self) -> str:
        """Identify the model by its content, so that a bundle may be moved, upgraded or given a drafter."""
        manifest, options = self.manifest, self.options
        parts: list[object] = [
            manifest.model.fingerprint,
            manifest.model.max_source_tokens,
            changed_fields(manifest.rules),
            manifest.text.prefix,
            manifest.text.files,
            manifest.calibration.tunings.get(self.precision),
        ]
        if options.uses_beams:
            parts.append(changed_fields(manifest.search))
        if options.beta > 1 or options.preset:  # a relaxed output depends on its drafts
            preset = manifest.calibration.presets.get(options.preset or "")
            parts += [manifest.drafter and manifest.drafter.files(), preset and (preset.beta, preset.tau)]
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(parts, order="deterministic"))
