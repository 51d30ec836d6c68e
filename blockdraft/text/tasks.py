"""What is done with one input: cut it into sources, decode each, check and retry it, and join the outputs."""

import logging
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import tee

from blockdraft.bundle import formats
from blockdraft.bundle.manifest import Manifest
from blockdraft.bundle.tasks import for_task, task_view
from blockdraft.engines.rows import Source
from blockdraft.errors import Message, OptionError
from blockdraft.options import Options
from blockdraft.runtime.core import Runtime
from blockdraft.text.answer import Answer
from blockdraft.text.checks import SEVERAL_SENTENCES, SPLIT_SUMMARY
from blockdraft.text.decoding import Attempt, Attempts, Decoding
from blockdraft.text.documents import Reader, Segment, read_document
from blockdraft.text.languages import language_choice
from blockdraft.text.prompt import Prompt, Prompter, require_text
from blockdraft.text.protection import attempts
from blockdraft.text.purposes import purpose_of
from blockdraft.text.sentences import (
    has_words,
    split_instruction,
    split_sentences,
)
from blockdraft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class TextTasks:
    """Each task returns an `Answer` at once. A `Submission` then decodes it, however its caller waits."""

    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, prompter: Prompter) -> None:
        self._runtime, self._tokenizer, self._prompter = runtime, tokenizer, prompter
        self._guided = formats.has_full_verifier(runtime.bundle.manifest)  # A retry may change logits.
        self._named_default_language = False

    def checked(self, options: Options | None) -> Options:
        """Complete the options, or refuse those that do not suit this model before any input is read."""
        options = options or Options()
        task = for_task(self._runtime.bundle, options.task, options.prefix)
        options = self._runtime.checked(options, self._prompter.rules(options), task)
        if options.pretokenized and task.manifest.model.family != "fairseq":
            raise OptionError(Message("{pretokenized} is only for fairseq checkpoints. Leave it out."))
        source, _ = language_choice(task.manifest.text.languages, options)
        if source not in (None, options.source_lang) and not self._named_default_language:
            self._named_default_language = True
            logger.warning("Taking the source language to be %s; set it with --source-lang.", source)
        return options

    def from_text(
        self,
        text: str,
        options: Options,
        on_source: Callable[[], None] = lambda: None,
        reader: Reader | None = None,
    ) -> Answer:
        """Translate, summarise or otherwise decode a text.

        `on_source` is called before a segment is tokenised, once for each of its beams or samples.
        """
        if reader is None:  # With a reader, the limit on characters holds for each segment.
            require_text(text)
        options = _seeded(options)
        instruction, body = split_instruction(text, self._tokenizer.added_tokens)
        split = partial(self._sentences, instruction, options=options)
        read = partial(read_document, body, protect=options.protect, reader=reader)
        document: Iterable[str | Segment]
        if options.protect or options.split_sentences or reader:
            document = read(split=split if options.split_sentences else None)
        else:
            instruction, document = "", [Segment(text) if has_words(text) else text]

        parts: list[str | list[Decoding]] = []
        for piece in document:
            if isinstance(piece, str):  # The skeleton passes through, since a model would invent something.
                parts.append(piece)
                continue
            for _ in range(max(int(options.num_beams), options.num_hypotheses)):
                on_source()
            prompts = attempts(
                instruction, piece, self._prompter, self._tokenizer, options, guided=self._guided
            )
            parts.append(self._decodings(prompts, options))

        purpose = purpose_of(self._view(options), text).kind
        segments, warnings = sum(isinstance(part, list) for part in parts), []
        if purpose == "translation" and not options.split_sentences:
            sentences = sum(isinstance(piece, Segment) for piece in read(split=split))
            if sentences > max(segments, 1):
                warnings.append(SEVERAL_SENTENCES)
        if purpose == "summarisation" and options.split_sentences and segments > 1:
            warnings.append(SPLIT_SUMMARY)
        return self._answer(parts, options, warnings)

    def from_ids(self, source_ids: list[int], options: Options) -> Answer:
        """Decode ids as they are."""
        prompt = self._prompter.from_ids(source_ids, options)
        return self._answer([self._decodings([prompt], _seeded(options))], options, [])

    def from_pair(self, pair: tuple[str, str], options: Options) -> Answer:
        """Score a target for its source."""
        prompt = self._prompter.for_scoring(*pair, options)
        return self._answer([self._decodings([prompt], options)], options, [])

    def _decode(self, prompts: Iterable[Prompt], options: Options) -> Attempts:
        """Decode one segment from each prompt in turn, until an output keeps every protected span."""
        tokenizer, faults = self._tokenizer.variant(pretokenized=options.pretokenized), dict[int, Attempt]()
        for prompt in prompts:
            source, task = Source.of_ids(prompt.source_ids), self._view(options)
            request = self._runtime.request(
                source, prompt.rules, options, task, prompt.target_prefix, prompt.guide
            )
            yield (attempt := Attempt(prompt, request))
            if request.error or not prompt.masked:
                return attempt
            faults.setdefault(
                prompt.masked.faults(tokenizer.decode(request.hypothesis(0).tokens[1:])), attempt
            )
            if 0 in faults:
                break
        return faults[min(faults)]

    def _decodings(self, prompts: Iterable[Prompt], options: Options) -> list[Decoding]:
        """Each sample is decoded by itself, from the next seed. The hypotheses of beams share a decoding."""
        if options.seed is None or not options.samples:
            return [Decoding(self._decode(prompts, options))]
        logprobs = options.logprobs or options.num_hypotheses > 1  # Several samples each have a score.
        return [
            Decoding(self._decode(own, replace(options, seed=seed % 2**64, logprobs=logprobs)))
            for seed, own in enumerate(tee(prompts, options.num_hypotheses), options.seed)
        ]

    def _sentences(self, instruction: str, text: str, options: Options) -> list[str]:
        manifest = self._view(options)
        chosen = language_choice(manifest.text.languages, options)[0] or options.source_lang
        return split_sentences(
            text, chosen or self._tokenizer.language or purpose_of(manifest, instruction).source_language
        )

    def _answer(self, parts: list[str | list[Decoding]], options: Options, warnings: list[Message]) -> Answer:
        tokenizer, answers = self._tokenizer.variant(pretokenized=options.pretokenized), []
        for index in range(options.num_hypotheses):
            sample, rank = (index, 0) if options.samples else (0, index)
            own = [part if isinstance(part, str) else part[sample] for part in parts]
            answers.append(Answer(own, tokenizer, options, warnings, rank=rank))
        answers[0].others = answers[1:]
        return answers[0]

    def _view(self, options: Options) -> Manifest:
        return task_view(self._runtime.bundle.manifest, options.task, options.prefix)


def _seeded(options: Options) -> Options:
    return (
        replace(options, seed=secrets.randbits(63)) if options.samples and options.seed is None else options
    )
