"""Which search a request's options ask for, and with what settings."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from blockdraft.bundle.contract import MAX_CANDIDATES
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.formats import has_full_verifier
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.limits import Limits
from blockdraft.errors import Message, OptionError
from blockdraft.options import MAX_BEAMS, Options
from blockdraft.runtime.search.base import Search
from blockdraft.runtime.search.beam import BeamSearch
from blockdraft.runtime.search.greedy import GreedySearch
from blockdraft.runtime.search.sampling import SamplingSearch
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.prompt import Prompt


def with_search_settings(options: Options, bundle: Bundle, limits: Limits | None) -> Options:
    """With the checkpoint's settings for beam search filled in."""
    manifest, settings = bundle.manifest, bundle.manifest.search
    if not has_full_verifier(manifest):
        if options.uses_beams or options.logprobs or _rules_on_host(options, manifest, limits):
            raise OptionError(
                f"{bundle.folder} was exported without beams, sampling, log-probabilities and some of the "
                f"rules for one call. Run: {bundle.upgrade_command}"
            )
        return options
    if not options.uses_beams:
        return options
    beams = settings.num_beams if options.num_beams == "auto" else options.num_beams
    if beams > (most := min(MAX_BEAMS, limits.max_block_size + 1) if limits else MAX_BEAMS):
        raise OptionError(Message("This backend has room for {most} beams. Lower {num_beams}.", most=most))
    if beams == 1:
        return replace(options, num_beams=1, length_penalty=None, early_stopping=None)
    penalty = settings.length_penalty if options.length_penalty is None else options.length_penalty
    stopping = settings.early_stopping if options.early_stopping is None else options.early_stopping
    return replace(options, num_beams=beams, length_penalty=penalty, early_stopping=stopping)


def seeded(options: Options) -> list[Options]:
    """For each request that one source takes: samples take one each, and other hypotheses share one."""
    if not options.samples:
        return [options]
    seed = secrets.randbits(63) if options.seed is None else options.seed
    logprobs = options.logprobs or options.num_hypotheses > 1  # for their scores
    return [
        replace(options, seed=(seed + index) % 2**64, logprobs=logprobs)
        for index in range(options.num_hypotheses)
    ]


def search_factory(
    prompt: Prompt, options: Options, manifest: Manifest, limits: Limits | None
) -> Callable[[], Search]:
    on_host = prompt.guide is not None or _rules_on_host(options, manifest, limits)
    renormalise = _renormalises(options, manifest)

    def new_search() -> Search:
        sequence = Sequence(prompt, options, manifest.model)
        if options.uses_beams:
            return BeamSearch(sequence, on_host=on_host, renormalise=renormalise)
        return SamplingSearch(sequence) if options.samples else GreedySearch(sequence, on_host=on_host)

    return new_search


def _renormalises(options: Options, manifest: Manifest) -> bool:
    return options.uses_beams and manifest.search.renormalize_logits


def _rules_on_host(options: Options, manifest: Manifest, limits: Limits | None) -> bool:
    """The graph has one repetition penalty, for logits. On a GPU it has room for the checkpoint's bans."""
    rules, exported = manifest.rules, manifest.graph_rules.repetition_penalty
    penalty = options.repetition_penalty or rules.repetition_penalty
    needs_unpenalised = options.uses_beams or options.logprobs
    return bool(
        options.samples
        or rules.sequence_bias
        or rules.encoder_repetition_penalty
        or _renormalises(options, manifest)
        or (penalty != 1 and (penalty != exported or needs_unpenalised))
        or (limits and (options.no_repeat_ngram_size or options.bad_word))
        or (limits and int(options.num_beams) + len(rules.eos_tokens) > MAX_CANDIDATES)
    )
