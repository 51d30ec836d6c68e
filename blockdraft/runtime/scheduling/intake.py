"""From a caller's options and inputs to answers that are ready to be decoded."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from blockdraft.bundle.manifest import Manifest, Setup
from blockdraft.engines.limits import Limits
from blockdraft.errors import InputError, OptionError
from blockdraft.runtime.drafting.base import Drafter
from blockdraft.runtime.drafting.lookahead import LookaheadDrafter
from blockdraft.runtime.options import Options
from blockdraft.runtime.scheduling.answer import Answer
from blockdraft.runtime.scheduling.presets import apply_preset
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
_PARAGRAPH = "This looks like a paragraph, and translation models may drop sentences. Try --split-sentences."


@dataclass
class Intake:
    manifest: Manifest
    setup: Setup
    limits: Limits | None
    tokenizer: Tokenizer
    prompter: Prompter
    drafters: dict[str, Drafter | None]
    _named_default_language: bool = field(default=False, init=False)

    def drafter(self, choice: str | Drafter) -> Drafter | None:
        if isinstance(choice, str) and choice not in self.drafters:
            raise OptionError(
                "This bundle has no trained drafter. Make one with `blockdraft train`, "
                f"or choose from: {', '.join(self.drafters)}."
            )
        return self.drafters[choice] if isinstance(choice, str) else choice

    def checked(self, options: Options | None) -> Options:
        """Refuse options that do not suit this model before any input is read."""
        manifest = self.manifest
        options = apply_preset(options or Options(), manifest, self.setup)
        self.drafter(options.drafter)
        if options.beta > manifest.model.candidates:
            raise OptionError(f"--beta is {options.beta}. Give at most {manifest.model.candidates}.")
        if options.pretokenized and manifest.model.family != "fairseq":
            raise OptionError("--pretokenized is for fairseq checkpoints alone. Leave it out.")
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
        parts: list[Sequence | str] = [
            self._sequence(self.prompter.build(instruction + it, options), options) if has_words(it) else it
            for it in pieces
        ]
        if not options.split_sentences and looks_like_paragraph(text, self.manifest, language):
            warnings.append(_PARAGRAPH)
        return Answer(parts, self.tokenizer.variant(pretokenized=options.pretokenized), warnings)

    def from_ids(self, source_ids: list[int], options: Options) -> Answer:
        sequence = self._sequence(self.prompter.from_ids(source_ids, options), options)
        return Answer([sequence], self.tokenizer.variant(pretokenized=options.pretokenized))

    def or_error(self, prepare: Callable[[], Answer]) -> Answer:
        try:
            return prepare()
        except InputError as error:
            return Answer([], self.tokenizer, error=str(error))

    def _sequence(self, prompt: Prompt, options: Options) -> Sequence:
        drafters = [self.drafter(options.drafter)]
        if options.drafter == "auto" and options.block_size is None:
            drafters += [self.drafter("copy")] * ("model" in self.drafters)
            drafters += [_LOOKAHEAD] * (options.beta == 1)  # its guesses are too poor to be let through
        return Sequence(prompt, options, [it for it in drafters if it is not None], self.manifest.model)
