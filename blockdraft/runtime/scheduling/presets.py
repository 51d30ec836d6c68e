"""Presets: relaxed verification that `calibrate` has confirmed, for users who ask for it by name."""

from dataclasses import replace

from blockdraft.bundle.manifest import Manifest, Setup
from blockdraft.errors import Message, OptionError
from blockdraft.options import Options


def apply_preset(options: Options, manifest: Manifest, setup: Setup) -> Options:
    if (name := options.preset) is None:
        return options
    presets, remedy = manifest.calibration.presets, "`blockdraft calibrate --max-quality-loss`"
    if name not in presets:
        choices = f"Choose from: {', '.join(presets)}, or make" if presets else "Make"
        raise OptionError(f"This bundle has no preset {name!r}. {choices} one with {remedy}.", "preset")
    preset = presets[name]
    if preset.setup.precision != setup.precision:
        cause = f"The preset {name!r} was confirmed in {preset.setup.precision}, not {setup.precision}"
        reason = "{cause}. Use that {precision}, or make another with {remedy}."
        raise OptionError(Message(reason, cause=cause, remedy=remedy), "preset")
    if manifest.exported_rules:
        reason = "The {preset} was confirmed for the bundle's own task. Leave it out, or {task} and {prefix}."
        raise OptionError(Message(reason))
    if preset.setup.drafter != setup.drafter:
        cause = f"The preset {name!r} was confirmed with another drafter"
        raise OptionError(f"{cause}. Renew it with {remedy}.", "preset")
    return replace(options, preset=None, beta=preset.beta, tau=preset.tau)
