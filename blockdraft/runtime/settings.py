"""Completing a caller's options from the bundle, and refusing those that it or the engine cannot follow."""

from dataclasses import replace
from typing import TypeVar

from blockdraft.bundle import formats
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Manifest, Rules, Setup
from blockdraft.engines.base import Capabilities
from blockdraft.errors import Message, OptionError, as_flag
from blockdraft.options import MAX_BEAMS, DecodingOptions

Given = TypeVar("Given", bound=DecodingOptions)


def with_preset(options: Given, manifest: Manifest, setup: Setup) -> Given:
    """A preset is relaxed verification that `calibrate` has confirmed, for users who ask for it by name."""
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


def with_beam_settings(options: Given, manifest: Manifest, capabilities: Capabilities) -> Given:
    """Fill in what the checkpoint asks for and the caller has left open."""
    if not options.uses_beams:
        return options
    settings = manifest.search
    if options.num_beams == "auto" and settings.num_beam_groups > 1:
        reason = "The checkpoint sets num_beam_groups, which is not supported. Give {num_beams} a number."
        raise OptionError(Message(reason))
    beams = settings.num_beams if options.num_beams == "auto" else options.num_beams
    if beams > (most := min(MAX_BEAMS, capabilities.max_width)):
        raise OptionError(Message("This backend has room for {most} beams. Lower {num_beams}.", most=most))
    if beams == 1:
        return replace(options, num_beams=1, length_penalty=None, early_stopping=None)
    penalty = settings.length_penalty if options.length_penalty is None else options.length_penalty
    stopping = settings.early_stopping if options.early_stopping is None else options.early_stopping
    return replace(options, num_beams=beams, length_penalty=penalty, early_stopping=stopping)


def require_support(
    options: DecodingOptions, rules: Rules, bundle: Bundle, capabilities: Capabilities
) -> None:
    manifest = bundle.manifest
    if not formats.has_full_verifier(manifest) and (
        options.uses_beams or options.logprobs or needs_all_logits(options, rules, manifest, capabilities)
    ):
        raise OptionError(
            f"{bundle.folder} was exported without beams, sampling, log-probabilities and some of the "
            f"rules for one call. Run: {bundle.upgrade_command}"
        )
    if options.beta > manifest.model.candidates:
        raise OptionError.invalid("beta", options.beta, f"Give at most {manifest.model.candidates}")
    new_tokens = min(rules.max_new_tokens, manifest.model.decoder_positions or rules.max_new_tokens)
    block_size = 0 if options.uses_beams else options.block_size or 0  # Beams are not drafted.
    for name, build_flag, wanted, room in (
        ("block_size", "max_block_size", block_size, capabilities.max_width - 1),
        ("max_new_tokens", "max_new_tokens", new_tokens, capabilities.max_new_tokens),
    ):
        if wanted > room:
            build = f"blockdraft build {as_flag(build_flag)} {wanted}"
            remedy = f"This backend has room for {room}. Lower it, or make engines with `{build}`"
            raise OptionError.invalid(name, wanted, remedy)


def renormalises(options: DecodingOptions, manifest: Manifest) -> bool:
    return options.uses_beams and manifest.search.renormalize_logits


def needs_all_logits(
    options: DecodingOptions, rules: Rules, manifest: Manifest, capabilities: Capabilities
) -> bool:
    """Return whether the host must apply the rules. The graph has one repetition penalty, and no biases."""
    penalty, exported = rules.repetition_penalty, manifest.graph_rules.repetition_penalty
    needs_unpenalised = options.uses_beams or options.logprobs
    own = manifest.rules
    adds_bans = (
        rules.no_repeat_ngram and not own.no_repeat_ngram
    ) or rules.banned_phrases != own.banned_phrases
    beam_candidates = (1 if options.num_beams == "auto" else options.num_beams) + len(rules.eos_tokens)
    return bool(
        options.samples
        or rules.sequence_bias
        or rules.encoder_repetition_penalty
        or renormalises(options, manifest)
        or (penalty != 1 and (penalty != exported or needs_unpenalised))
        or (adds_bans and not capabilities.takes_any_bans)
        or beam_candidates > capabilities.max_candidates
    )
