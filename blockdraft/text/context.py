"""What the tasks of one input share, and the plainest of them: decoding a segment as it is."""

from dataclasses import dataclass, replace
from typing import Any

from blockdraft.bundle import formats
from blockdraft.bundle.manifest import Manifest, Purpose
from blockdraft.engines.rows import Source
from blockdraft.errors import Message
from blockdraft.options import Options
from blockdraft.runtime.core import Runtime
from blockdraft.text import notices
from blockdraft.text.decoding import Outputs, Task, Wait
from blockdraft.text.documents import Splitter
from blockdraft.text.notices import Notice
from blockdraft.text.output import Attempt, Output
from blockdraft.text.prompt import Prompt, Prompter
from blockdraft.text.sentences import has_words, split_sentences
from blockdraft.text.tokenizer import Tokenizer

_MIN_RATIO = 0.5  # Lengths are compared in tokens, which unlike characters compare across scripts.
_MIN_SOURCE_TOKENS = 8  # Below this, the ratio says nothing.


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    prompter: Prompter
    tokenizer: Tokenizer
    manifest: Manifest  # This has the input's task in view.
    options: Options
    purpose: Purpose  # Its languages are those of this input, where they are known.
    instruction: str = ""  # Each source starts with this.
    is_document: bool = False  # Its format has a structure, and one sentence must not cost the rest.

    def with_options(self, **changes: Any) -> "Context":
        return replace(self, options=replace(self.options, **changes))

    @property
    def ranks(self) -> range:
        """Each sample is a search of its own, while beams give several hypotheses from one."""
        return range(1 if self.options.samples else self.options.num_hypotheses)

    @property
    def splitter(self) -> Splitter | None:
        return self.sentences if self.options.split_sentences else None

    @property
    def has_logits(self) -> bool:
        """Tell whether the bundle can score a text, and guide a search."""
        return formats.has_full_verifier(self.manifest)

    def sentences(self, text: str) -> list[str]:
        return split_sentences(text, self.purpose.source_language)

    def prompt(self, text: str) -> Prompt:
        return self.prompter.build(self.instruction + text, self.options)

    def attempt(self, prompt: Prompt) -> Attempt:
        source = Source.of_ids(prompt.source_ids)
        request = self.runtime.request(
            source, prompt.rules, self.options, self.manifest, prompt.target_prefix, prompt.guide
        )
        return Attempt(prompt, request)

    def decode(self, prompt: Prompt, *, streamed: bool = False) -> Task[list[Output]]:
        """Return the output of each hypothesis."""
        attempt = self.attempt(prompt)
        yield Wait([attempt.request], attempt if streamed else None)
        return [Output.of(attempt, rank, self.tokenizer) for rank in self.ranks]

    def as_it_is(self, prompt: Prompt) -> Task[Outputs]:
        """Return the model's own output, with a warning for whatever it seems to have lost."""
        outputs = yield from self.decode(prompt, streamed=True)
        return [[replace(output, warnings=self.warnings(prompt, output))] for output in outputs]

    def warnings(self, prompt: Prompt, output: Output) -> list[Notice]:
        warnings, count = list(prompt.warnings), len(output.token_ids)
        is_at_limit = output.finish_reason == "length"
        if (
            is_at_limit
            and count == self.manifest.model.decoder_positions
            and count < prompt.rules.max_new_tokens
        ):
            warnings.append(Notice("cut", f"The output stopped at this model's last position, {count}."))
        warnings += [notices.GAP] * (self.tokenizer.target_unknown in output.token_ids)
        if is_at_limit and self.options.max_new_tokens is not None:
            return warnings
        translated = prompt.text_tokens if self.purpose.kind == "translation" else 0
        if not has_words(output.written):
            warnings.append(notices.EMPTY)
        elif is_at_limit and translated:
            cut = "The translation was cut off after {count} tokens. Raise {max_new_tokens}, or split it."
            warnings.append(Notice("cut", Message(cut, count=count)))
        elif translated >= max(_MIN_SOURCE_TOKENS, (count + 1) / _MIN_RATIO):
            warnings.append(notices.SHORT)
        return warnings + ([] if is_at_limit else notices.lost_spans(prompt.expected_spans, output.written))
