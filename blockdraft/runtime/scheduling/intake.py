"""From a caller's options and inputs to answers that are ready to be decoded."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.formats import has_full_verifier
from blockdraft.bundle.manifest import Manifest, Setup
from blockdraft.bundle.tasks import for_task, task_view
from blockdraft.engines.limits import Limits
from blockdraft.errors import InputError, Message, OptionError
from blockdraft.options import Drafter, Options
from blockdraft.runtime.drafting.base import CallerDrafter, Proposer
from blockdraft.runtime.drafting.lookahead import LookaheadDrafter
from blockdraft.runtime.scheduling.answer import Answer
from blockdraft.runtime.scheduling.presets import apply_preset
from blockdraft.runtime.scheduling.request import Attempt, Request, ignore
from blockdraft.runtime.scheduling.searches import search_factory, seeded, with_search_settings
from blockdraft.text.checks import SEVERAL_SENTENCES, SPLIT_SUMMARY, is_summariser, is_translator
from blockdraft.text.documents import Reader, Segment, read_document
from blockdraft.text.languages import language_choice
from blockdraft.text.prompt import Prompt, Prompter, require_text
from blockdraft.text.protection import attempts
from blockdraft.text.purposes import purpose_of
from blockdraft.text.sentences import has_words, split_instruction, split_sentences, unwrapped
from blockdraft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_LOOKAHEAD = LookaheadDrafter()
_NO_MODEL = "This bundle has no trained drafter. Make one with `blockdraft train`"
_NO_INT8 = "The int8 drafter is for fp32 on the fused CPU engine. Decode on that"


@dataclass
class Intake:
    bundle: Bundle
    setup: Setup
    limits: Limits | None
    tokenizer: Tokenizer
    prompter: Prompter
    drafters: dict[str, Proposer | None]
    _named_default_language: bool = field(default=False, init=False)

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    def drafter(self, choice: str | Drafter) -> Drafter | None:
        if isinstance(choice, str) and choice not in self.drafters:
            cause = _NO_INT8 if choice == "int8" else _NO_MODEL
            raise OptionError(f"{cause}, or choose from: {', '.join(self.drafters)}.", "drafter")
        return self.drafters[choice] if isinstance(choice, str) else choice

    def checked(self, options: Options | None) -> Options:
        """Refuse options that do not suit this model before any input is read."""
        options = options or Options()
        manifest = (bundle := for_task(self.bundle, options.task, options.prefix)).manifest
        options = with_search_settings(apply_preset(options, manifest, self.setup), bundle, self.limits)
        self.drafter(options.drafter)
        self.prompter.rules(options)
        if options.drafter == "int8" and options.uses_beams:
            raise OptionError(
                Message("The int8 drafter does not draft for {num_beams}. Leave out {drafter}.")
            )
        if options.beta > manifest.model.candidates:
            raise OptionError.invalid("beta", options.beta, f"Give at most {manifest.model.candidates}")
        if options.pretokenized and manifest.model.family != "fairseq":
            raise OptionError(Message("{pretokenized} is only for fairseq checkpoints. Leave it out."))
        if self.limits is not None:
            self.limits.require_room(manifest, options.block_size, options.max_new_tokens)
        source, _ = language_choice(manifest.text.languages, options)
        if source not in (None, options.source_lang) and not self._named_default_language:
            self._named_default_language = True
            logger.warning("Taking the source language to be %s; set it with --source-lang.", source)
        return options

    def from_text(
        self,
        text: str,
        options: Options,
        on_source: Callable[[], None] = ignore,
        reader: Reader | None = None,
    ) -> Answer:
        """`on_source` is called before a source is tokenised, once for each of its beams or samples."""
        require_text(text)
        instruction, rest = split_instruction(text, self.tokenizer.added_tokens)
        manifest, split = self._for(options), partial(self._sentences, instruction, options=options)
        pieces: Iterable[str | Segment]
        if options.protect or options.split_sentences or reader:
            splitter = split if options.split_sentences else None
            pieces = read_document(rest, protect=options.protect, split=splitter, reader=reader)
        else:
            instruction, pieces = "", [Segment(text) if has_words(text) else text]
        parts: list[list[Prompt] | str] = []
        for piece in pieces:  # the skeleton passes through, since a model would invent something
            is_decoded = isinstance(piece, Segment)
            for _ in range(is_decoded * max(int(options.num_beams), options.num_hypotheses)):
                on_source()
            parts.append(self._prompts(instruction, piece, options) if isinstance(piece, Segment) else piece)
        sources, warnings = sum(isinstance(part, list) for part in parts), []
        if not is_translator(manifest, text):
            warnings = [SPLIT_SUMMARY] * (
                options.split_sentences and sources > 1 and is_summariser(manifest, text)
            )
        elif not options.split_sentences:
            sentences = read_document(rest, protect=options.protect, split=split, reader=reader)
            count = sum(isinstance(part, Segment) for part in sentences)
            warnings = [SEVERAL_SENTENCES] * (count > max(sources, 1))
        return self._answer(parts, options, warnings)

    def from_ids(self, source_ids: list[int], options: Options) -> Answer:
        return self._answer([[self.prompter.from_ids(source_ids, options)]], options, [])

    def from_pair(self, pair: tuple[str, str], options: Options) -> Answer:
        """To score a target."""
        return self._answer([[self.prompter.for_scoring(*pair, options)]], options, [])

    def or_error(self, prepare: Callable[[], Answer]) -> Answer:
        try:
            return prepare()
        except InputError as error:
            return Answer([], self.tokenizer, error=error.args[0])

    def _for(self, options: Options) -> Manifest:
        return task_view(self.manifest, options.task, options.prefix)

    def _prompts(self, instruction: str, piece: Segment, options: Options) -> list[Prompt]:
        if options.protect:
            guided = has_full_verifier(self.manifest)
            return list(attempts(instruction, piece, self.prompter, self.tokenizer, options, guided=guided))
        return [
            self.prompter.build(
                instruction + (unwrapped(piece.text) if options.split_sentences else piece.text), options
            )
        ]

    def _sentences(self, instruction: str, text: str, options: Options) -> list[str]:
        chosen = language_choice(self._for(options).text.languages, options)[0] or options.source_lang
        stated = purpose_of(self._for(options), instruction).source_language
        return split_sentences(text, chosen or stated or self.tokenizer.language)

    def _answer(self, parts: list[list[Prompt] | str], options: Options, warnings: list[Message]) -> Answer:
        tokenizer = self.tokenizer.variant(pretokenized=options.pretokenized)
        runs = [
            [part if isinstance(part, str) else self._request(part, each, tokenizer) for part in parts]
            for each in seeded(options)
        ]
        ranks = range(1 if options.samples else options.num_hypotheses)
        first, *others = (Answer(run, tokenizer, warnings, rank=rank) for run in runs for rank in ranks)
        first.others = others
        return first

    def _request(self, prompts: list[Prompt], options: Options, tokenizer: Tokenizer) -> Request:
        manifest = self._for(options)
        tries = [
            Attempt(prompt, search_factory(prompt, options, manifest, self.limits)) for prompt in prompts
        ]
        return Request(tries, self._proposers(options), tokenizer)

    def _proposers(self, options: Options) -> list[Proposer]:
        if (first := self.drafter(options.drafter)) is None:
            return []
        if options.drafter != "auto":
            return [first if isinstance(first, Proposer) else CallerDrafter(first)]
        # At a fixed block, relaxed verification and the paper's drafter are the paper's algorithm: one chain.
        is_relaxed, spec = options.beta > 1, self.manifest.drafter
        alone = options.block_size and (is_relaxed or (spec and spec.kind == "fairseq"))
        # Lookahead's guesses are too poor to be let through by relaxed verification, and beams have better.
        is_plain = not (is_relaxed or options.uses_beams)
        drafters = [self.drafters.get("model"), self.drafters["copy"], _LOOKAHEAD if is_plain else None]
        if is_plain and not (options.block_size or options.samples):  # it is expensive, so it must be right
            drafters.append(self.drafters.get("int8"))
        return [drafter for drafter in drafters if drafter is not None][: 1 if alone else None]
