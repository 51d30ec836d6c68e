"""From a caller's options and inputs to answers that are ready to be decoded."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from blockdraft.bundle.manifest import Manifest, Setup
from blockdraft.engines.limits import Limits
from blockdraft.errors import InputError, Message, OptionError
from blockdraft.runtime.drafting.base import CallerDrafter, Proposer
from blockdraft.runtime.drafting.lookahead import LookaheadDrafter
from blockdraft.runtime.options import Drafter, Options
from blockdraft.runtime.scheduling.answer import Answer
from blockdraft.runtime.scheduling.presets import apply_preset
from blockdraft.runtime.scheduling.request import Request
from blockdraft.runtime.search.greedy import GreedySearch
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.text.prompt import Prompt, Prompter, language_choice, require_text
from blockdraft.runtime.text.sentences import (
    has_words,
    looks_like_paragraph,
    split_instruction,
    split_sentences,
)
from blockdraft.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_LOOKAHEAD = LookaheadDrafter()
_PARAGRAPH = Message(
    "This looks like a paragraph, and translation models may drop sentences. Try {split_sentences}."
)


@dataclass
class Intake:
    manifest: Manifest
    setup: Setup
    limits: Limits | None
    tokenizer: Tokenizer
    prompter: Prompter
    drafters: dict[str, Proposer | None]
    _named_default_language: bool = field(default=False, init=False)

    def drafter(self, choice: str | Drafter) -> Drafter | None:
        if isinstance(choice, str) and choice not in self.drafters:
            raise OptionError(
                "This bundle has no trained drafter. Make one with `blockdraft train`, "
                f"or choose from: {', '.join(self.drafters)}.",
                "drafter",
            )
        return self.drafters[choice] if isinstance(choice, str) else choice

    def checked(self, options: Options | None) -> Options:
        """Refuse options that do not suit this model before any input is read."""
        manifest = self.manifest
        options = apply_preset(options or Options(), manifest, self.setup)
        self.drafter(options.drafter)
        if options.beta > manifest.model.candidates:
            raise OptionError.invalid("beta", options.beta, f"Give at most {manifest.model.candidates}")
        if options.pretokenized and manifest.model.family != "fairseq":
            raise OptionError(Message("{pretokenized} is only for fairseq checkpoints. Leave it out."))
        if self.limits is not None:
            self.limits.require_room(manifest, options.block_size, options.max_new_tokens)
        source, _ = language_choice(manifest.text.languages, options)
        if source != options.source_lang and not self._named_default_language:
            self._named_default_language = True
            logger.warning("Taking the source language to be %s; set it with --source-lang.", source)
        return options

    def from_text(self, text: str, options: Options) -> Answer:
        """Text without a letter or a digit passes through, since a model would invent something."""
        require_text(text)
        language = language_choice(self.manifest.text.languages, options)[0]
        instruction, pieces, warnings = "", [text], []
        if options.split_sentences:
            instruction, rest = split_instruction(text)
            pieces = split_sentences(rest, language)
        parts: list[Request | str] = [
            self._request(self.prompter.build(instruction + piece, options), options)
            if has_words(piece)
            else piece
            for piece in pieces
        ]
        if not options.split_sentences and looks_like_paragraph(text, self.manifest, language):
            warnings.append(_PARAGRAPH)
        return Answer(parts, self.tokenizer.variant(pretokenized=options.pretokenized), warnings)

    def from_ids(self, source_ids: list[int], options: Options) -> Answer:
        request = self._request(self.prompter.from_ids(source_ids, options), options)
        return Answer([request], self.tokenizer.variant(pretokenized=options.pretokenized))

    def or_error(self, prepare: Callable[[], Answer]) -> Answer:
        try:
            return prepare()
        except InputError as error:
            return Answer([], self.tokenizer, error=error.args[0])

    def _request(self, prompt: Prompt, options: Options) -> Request:
        search = GreedySearch(Sequence(prompt, options, self.manifest.model))
        return Request(search, self._proposers(options), prompt.warnings)

    def _proposers(self, options: Options) -> list[Proposer]:
        if (first := self.drafter(options.drafter)) is None:
            return []
        if options.drafter != "auto":
            return [first if isinstance(first, Proposer) else CallerDrafter(first)]
        # At a fixed block, relaxed verification and the paper's drafter are the paper's algorithm: one chain.
        is_relaxed, spec = options.beta > 1, self.manifest.drafter
        alone = options.block_size and (is_relaxed or (spec and spec.kind == "fairseq"))
        # Lookahead's guesses are too poor to be let through by relaxed verification.
        drafters = [self.drafters.get("model"), self.drafters["copy"], None if is_relaxed else _LOOKAHEAD]
        return [drafter for drafter in drafters if drafter is not None][: 1 if alone else None]
