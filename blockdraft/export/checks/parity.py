"""Decoding the same inputs with a bundle and with its checkpoint, and finding where they differ."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Manifest
from blockdraft.bundle.tasks import for_task
from blockdraft.engines.rows import Source
from blockdraft.errors import CheckpointError, InputError
from blockdraft.export.checks.reference import TIE_MARGINS, Expected, Reference
from blockdraft.export.readers.adapter import ADAPTER_CONFIG
from blockdraft.export.readers.checkpoint import Checkpoint
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result
from blockdraft.speech.audio import Samples
from blockdraft.speech.whisper import AUTO
from blockdraft.text.directions import with_direction
from blockdraft.text.prompt import with_any_language
from blockdraft.text.sentences import has_words
from blockdraft.text.tokenizer import STRUCTURAL

SAMPLES = (
    "The ferry to the island leaves at 7:45, and the café on board opens ten minutes later.",
    "Größere Züge fahren nicht.  Où est la gare? Tickets cost €12 (children: half).",
)
_SCORE_TOLERANCE = 1e-3  # in FP32


@dataclass(frozen=True)
class Finding:
    line: int
    setting: str
    message: str
    is_tie: bool = False


def sample_options(manifest: Manifest, options: Options) -> Options:
    """Return options under which any bundle of text can decode `SAMPLES`."""
    return replace(with_any_language(manifest, options), truncate=True, raw=True)


def load_origin(bundle: Bundle, checkpoint: str | None = None) -> Checkpoint:
    """Load the checkpoint that a bundle was exported from, or `checkpoint` in its place."""
    origin = bundle.manifest.origin
    base = origin.base
    if base and (bundle.folder / base).is_dir():
        base = str(bundle.folder / base)
    load = partial(Checkpoint.load, task=origin.task)
    if checkpoint is not None:
        return load(checkpoint, base=base if (Path(checkpoint) / ADAPTER_CONFIG).is_file() else None)
    if origin.folder is None:
        return load(origin.name, revision=origin.revision, base=base)
    if not (folder := (bundle.folder.resolve() / origin.folder).resolve()).exists():
        raise CheckpointError(f"The checkpoint {origin.name} is not at {folder}. Name it with --checkpoint.")
    return load(str(folder), base=base)


def compare(
    generator: Generator,
    checkpoint: Checkpoint,
    texts: list[str],
    settings: dict[str, Options],
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> Iterator[Finding]:
    """Yield every difference from the checkpoint, under named settings that may differ only in speed."""
    settings = {
        name: with_direction(generator.bundle, replace(each, raw=True)) for name, each in settings.items()
    }
    options = next(iter(settings.values()))
    manifest = for_task(generator.bundle, options.task, options.prefix).manifest
    reference = Reference(replace(checkpoint, task=manifest.origin.task), manifest, options)
    runs = {name: generator.generate_iter(texts, setting) for name, setting in settings.items()}
    for line, text in enumerate(progress(texts), 1):
        results = {name: next(run) for name, run in runs.items()}
        if not has_words(text):
            continue
        try:
            prompt = generator.prompter.build(text, options)
        except InputError as error:
            yield Finding(line, "input", str(error))
            continue
        # Unlike `transformers`, Blockdraft reads `<s>` and the like as plain text, on purpose.
        comparable = reference.tokenizer is not None and not STRUCTURAL.search(text)
        if comparable and (source_ids := prompt.source_ids) != (theirs := reference.tokenise(text)):
            yield Finding(line, "tokenizer", f"the source is {source_ids}, not {theirs}")
            continue
        expected, start = reference.decode(prompt), [prompt.rules.start_token or 0]
        logprobs = partial(reference.logprobs, Source.of_ids(prompt.source_ids), start)
        for name, result in results.items():
            if finding := _judge(reference, generator, logprobs, expected, result, Finding(line, name, "")):
                yield finding


def compare_windows(
    generator: Generator,
    checkpoint: Checkpoint,
    windows: list[Samples],
    settings: dict[str, Options],
    progress: Callable[[list[Samples]], Iterable[Samples]] = iter,
) -> Iterator[Finding]:
    """This is `compare` for windows of speech, whose numbers stand for lines."""
    whisper, options = generator.speech.whisper, generator.speech.checked(next(iter(settings.values())))
    reference, rules = (
        Reference(checkpoint, generator.bundle.manifest, options),
        generator.prompter.rules(options),
    )
    size, runs = max(each.batch_size for each in settings.values()), {}
    for each in settings.values():  # Otherwise the first windows would hardly be drafted.
        generator.runtime.prepare_drafters(each)
    for index, samples in enumerate(progress(windows)):
        if index % size == 0:
            batch = windows[index : index + size]
            runs = {
                name: generator.transcribe(batch, replace(each, raw=True)) for name, each in settings.items()
            }
        results = {name: run[index % size] for name, run in runs.items()}
        source, language = whisper.source(samples, raw=True), next(iter(results.values())).language or "en"
        if options.language == AUTO:
            logits = checkpoint.logits(source, [rules.start_token or 0])[0]
            scores = {code: float(logits[token]) for code, token in whisper.speech.languages.items()}
            if margin := scores[theirs := max(scores, key=scores.__getitem__)] - scores[language]:
                message = f"it is {language} where the checkpoint hears {theirs}, by a margin of {margin:.2e}"
                yield Finding(index + 1, "language", message, margin < TIE_MARGINS[generator.precision])
        prefix = whisper.prefix(language, options, whisper.prompt_ids(options.prompt), timestamps=False)
        expected = reference.transcribe(source, prefix, language, rules)
        logprobs = partial(reference.logprobs, source, prefix)
        for name, result in results.items():
            if (
                options.uses_beams and not result.error
            ):  # A transcript has no score, so the checkpoint gives it.
                own = logprobs(ids) if (ids := _with_eos(result)) != expected.output_ids else None
                score = sum(own) / len(own) ** (options.length_penalty or 0) if own else expected.beams[0][1]
                result = replace(result, score=score)
            if finding := _judge(
                reference, generator, logprobs, expected, result, Finding(index + 1, name, "")
            ):
                yield finding


def _judge(
    reference: Reference,
    generator: Generator,
    logprobs: Callable[[list[int]], list[float]],
    expected: Expected,
    result: Result,
    finding: Finding,
) -> Finding | None:
    if result.error:
        return replace(finding, message=result.error)
    output_ids, margin = _with_eos(result), TIE_MARGINS[generator.precision]
    if expected.beams:
        if differing := _judge_beams(expected, result, margin, finding):
            return differing
    elif difference := expected.first_difference(output_ids):
        ours, theirs = (
            f"{token} {(reference.tokenizer or generator.tokenizer).decode([token])!r}"
            for token in (difference.actual, difference.expected)
        )
        message = (
            f"output token {difference.index + 1} is {ours} where the checkpoint gives {theirs}, "
            f"by a logit margin of {difference.margin:.2e}"
        )
        return replace(finding, message=message, is_tie=difference.margin < margin)
    if result.token_logprobs is not None:
        pairs = zip(result.token_logprobs, logprobs(output_ids), strict=True)
        if (error := max(abs(ours - theirs) for ours, theirs in pairs)) > max(margin, _SCORE_TOLERANCE):
            return replace(finding, message=f"a token's log-probability is off by {error:.2e}")
    if reference.tokenizer is None:
        return None
    if generator.bundle.manifest.speech:
        output_ids = generator.speech.whisper.text_ids(output_ids)
    text = reference.tokenizer.decode(output_ids, skip_special_tokens=True).strip()
    if result.text != text:
        return replace(finding, message=f"the text is {result.text!r} where the checkpoint gives {text!r}")
    return None


def _judge_beams(expected: Expected, result: Result, margin: float, finding: Finding) -> Finding | None:
    """Another hypothesis is a tie if its score is as good, to within the margin for one token."""
    pairs = zip(result.hypotheses or [result], expected.beams, strict=True)
    for rank, (ours, (their_ids, their_score)) in enumerate(pairs, 1):
        gap = abs((ours.score or 0) - their_score)
        scores = f"a score of {ours.score:.5f} where the checkpoint's has {their_score:.5f}"
        if _with_eos(ours) != their_ids:
            message = f"hypothesis {rank} is another, {ours.text!r}, with {scores}"
            return replace(finding, message=message, is_tie=gap < margin / len(their_ids))
        if gap > max(margin, _SCORE_TOLERANCE * max(abs(their_score), 1)):
            return replace(finding, message=f"hypothesis {rank} has {scores}")
    return None


def _with_eos(result: Result) -> list[int]:
    return result.token_ids + ([] if result.eos_token is None else [result.eos_token])
