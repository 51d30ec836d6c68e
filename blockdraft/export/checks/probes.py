"""The checkpoint's own answers to a few short inputs, by which a GPU backend is checked at load."""

from blockdraft.bundle.manifest import Manifest, Probe
from blockdraft.engines.gpu.probes import PROBE_TOKENS
from blockdraft.engines.rows import Source
from blockdraft.export.checks.parity import SAMPLES, sample_options
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.generator import Generator
from blockdraft.options import Options

_SOURCE_TOKENS = (32, 20, 0)  # the last is the shortest source, which fits any engine


def record_probes(generator: Generator, checkpoint: Checkpoint) -> list[Probe]:
    """The bundle only chooses the tokens to follow. Their scores are those of `transformers`."""
    manifest = generator.bundle.manifest
    if manifest.speech:
        return [_speech_probe(generator, checkpoint, seed) for seed in (1, 2)]
    options = sample_options(manifest, Options(max_new_tokens=PROBE_TOKENS, drafter="none"))
    prompt = generator.prompter.build(SAMPLES[0], options)
    end = len(prompt.source_ids) - len(manifest.text.after)
    text, after = prompt.source_ids[:end], prompt.source_ids[end:]
    sources = [
        text[: max(size - len(after), len(manifest.text.before) + 1)] + after for size in _SOURCE_TOKENS
    ]
    length, probes = min(PROBE_TOKENS, manifest.model.decoder_positions or PROBE_TOKENS), []
    for source, result in zip(sources, generator.generate_from_ids(sources, options), strict=True):
        # M2M100 places tokens after a pad in one way when it generates, and in another when it scores.
        output = [token for token in result.token_ids if token != generator.tokenizer.pad]
        tokens = ([prompt.rules.start_token or 0, *output] * length)[:length]
        probes.append(_scored(checkpoint, manifest, source, tokens))
    return probes


def _speech_probe(generator: Generator, checkpoint: Checkpoint, seed: int) -> Probe:
    whisper = generator.speech.whisper
    prefix = whisper.prefix(next(iter(whisper.speech.languages), "en"), Options(), [], timestamps=False)
    tokens = [*prefix, *whisper.prompt_ids(SAMPLES[seed - 1])][: min(PROBE_TOKENS, whisper.max_context)]
    return _scored(checkpoint, generator.bundle.manifest, [seed], tokens)


def _scored(checkpoint: Checkpoint, manifest: Manifest, source_ids: list[int], tokens: list[int]) -> Probe:
    logprobs, ids = checkpoint.logits(Source.of_probe(source_ids, manifest), tokens).log_softmax(-1).max(-1)
    return Probe(source_ids, tokens, ids.tolist(), [round(value, 4) for value in logprobs.tolist()])
