"""What Whisper can be asked about one window: its language, its text, and the times of its tokens."""

import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from blockdraft.bundle.manifest import Rules, Speech
from blockdraft.engines.rows import Ranges, Source
from blockdraft.options import Options
from blockdraft.results import TranscriptChunk
from blockdraft.runtime.core import Runtime
from blockdraft.runtime.request import Request
from blockdraft.runtime.search.rules import Grammar
from blockdraft.speech.audio import Samples
from blockdraft.speech.features import POSITION, log_mel
from blockdraft.speech.timestamps import Timestamps
from blockdraft.text.prompt import Prompter
from blockdraft.text.tokenizer import Tokenizer

Value = TypeVar("Value")
# A task yields a request to wait for its next report, or a chunk for its caller.
Task = Generator[Request | TranscriptChunk, None, Value]

AUTO = "auto"  # As a language, this asks for detection.

_OPENING_CHOICES = 16  # This is more than the tokens from the last language to `no_timestamps`.


class Opening(NamedTuple):
    """What the model thinks of a window before it writes anything."""

    language: str
    language_prob: float  # This is the probability that there is speech, and in that language.
    no_speech_prob: float


@dataclass(frozen=True)
class Attempt:
    """One decoding of a window, without its prompt and the final EOS."""

    ids: list[int]
    drafted: list[bool]
    text: str
    avg_logprob: float
    text_logprobs: list[float]
    is_cut_short: bool
    temperature: float

    @property
    def compression_ratio(self) -> float:
        return len(content := self.text.encode()) / len(zlib.compress(content))


class Whisper:
    def __init__(self, runtime: Runtime, tokenizer: Tokenizer, prompter: Prompter, speech: Speech) -> None:
        self._runtime, self._prompter, self._manifest = runtime, prompter, runtime.bundle.manifest
        self.tokenizer, self.speech, self.timestamps = tokenizer, speech, Timestamps(self._manifest, speech)
        self.positions = self._manifest.model.max_source_tokens
        self.window = self.positions * POSITION  # in samples
        self.eos = min(self._manifest.rules.eos_tokens)  # Text has the ids before this one.
        assert self._manifest.model.decoder_positions is not None
        self._room = min(self._manifest.model.decoder_positions - 1, runtime.capabilities.max_new_tokens)
        self.max_context = self._room // 2  # The other half is for the output.

    def source(self, samples: Samples, *, raw: bool) -> Source:
        """A `raw` window is padded as `transformers` pads it. A window's requests share its encoding."""
        features = log_mel(samples, self.positions, self.speech.mel_bins, blank=not raw)
        return Source(self.positions, [], features, {})

    def text_ids(self, ids: list[int]) -> list[int]:
        return [token for token in ids if token < self.eos]

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(self.text_ids(ids))

    def translates(self, options: Options) -> bool:
        return options.translate or self.speech.translates

    def prompt_ids(self, prompt: str | None) -> list[int]:
        return self.text_ids(self.tokenizer.encode(f" {prompt.strip()}")) if prompt and prompt.strip() else []

    def prefix(self, language: str, options: Options, context: list[int], *, timestamps: bool) -> list[int]:
        """Return the decoder's input before the output. `context` is what was said before."""
        speech = self.speech
        tokens = [speech.previous_text, *context] if context else []
        tokens.append(self._manifest.rules.start_token or 0)
        if speech.languages:
            task = speech.tasks["translate" if self.translates(options) else "transcribe"]
            tokens += [speech.languages[language], task]
        return tokens if timestamps else [*tokens, speech.no_timestamps]

    def opening_request(self, source: Source, options: Options) -> Request:
        """The first token is a language or `no_speech`, so one pass gives the probabilities of both."""
        ids = [*self.speech.languages.values(), self.speech.no_speech, self.speech.no_timestamps]
        ranges, start = Ranges(min(ids), max(ids) + 1), self._manifest.rules.start_token or 0
        scored = replace(plain(options), logprobs=True, top_logprobs=_OPENING_CHOICES)
        return self._request(source, [start], self._no_rules(1), scored, lambda tokens: ranges)

    def opening(self, request: Request) -> Opening:
        top = request.sequence.logprobs[0].top
        probs = {code: math.exp(top[token]) for code, token in self.speech.languages.items() if token in top}
        language = max(probs, key=probs.__getitem__, default="en")
        no_speech = math.exp(top.get(self.speech.no_speech, -math.inf))
        if not probs:  # An English model cannot spread its doubt over languages, so it counts twice.
            return Opening(language, (1 - no_speech) ** 2, no_speech)
        # A model that was fine-tuned without a language in its labels goes straight on to `no_timestamps`.
        unnamed = math.exp(top.get(self.speech.no_timestamps, -math.inf))
        return Opening(language, probs[language] + unnamed, no_speech)

    def text_request(
        self,
        source: Source,
        prefix: list[int],
        options: Options,
        *,
        timestamps: bool,
        heard: range = range(0),
    ) -> Request:
        """As in `transformers`, lengths count what follows the prefix."""
        rules, forced = self._prompter.rules(options), len(prefix) - 1
        rules = structs.replace(
            rules,
            max_new_tokens=min(forced + rules.max_new_tokens, self._room),
            min_new_tokens=rules.min_new_tokens and forced + rules.min_new_tokens,
        )
        grammar = partial(self.timestamps.allowed, heard=heard) if timestamps else None
        return self._request(source, prefix, rules, options, grammar)

    def attempt(self, request: Request) -> Attempt:
        """Return what a request has written so far."""
        sequence = request.hypothesis(0)
        forced = len(sequence.rules.prefix)
        ids, logprobs = sequence.output_ids(forced), sequence.logprobs[forced:]
        return Attempt(
            ids,
            sequence.drafted[forced : forced + len(ids)],
            self.text(ids),
            sum(each.logprob for each in logprobs) / max(len(logprobs), 1),
            [each.logprob for each in logprobs if each.token < self.eos],
            request.finish_reason == "length",
            request.options.temperature,
        )

    def alignment_request(
        self, source: Source, prefix: list[int], ids: list[int], options: Options
    ) -> Request:
        tokens = [*prefix, *ids, self.eos][: self._room + 1]
        return self._request(source, tokens, self._no_rules(len(tokens) - 1), plain(options), aligned=True)

    def alignment(self, request: Request, prefix: list[int]) -> NDArray[np.float32]:
        """Return where the decoder looked for each token after the prefix, and for EOS: [tokens, source]."""
        return np.array((request.sequence.alignment or [])[len(prefix) - 1 :])

    def _no_rules(self, length: int) -> Rules:
        return Rules(start_token=0, eos_tokens=(self.eos,), max_new_tokens=length)

    def _request(
        self,
        source: Source,
        tokens: list[int],
        rules: Rules,
        options: Options,
        grammar: Grammar | None = None,
        *,
        aligned: bool = False,
    ) -> Request:
        rules, forced = structs.replace(rules, start_token=tokens[0]), tuple(tokens[1:])
        return self._runtime.request(
            source, rules, options, self._manifest, forced, grammar=grammar, aligned=aligned
        )


def plain(options: Options) -> Options:
    """Return options for greedy decoding, which batch as the caller's do."""
    return Options(drafter="none", batch_size=options.batch_size, batch_tokens=options.batch_tokens)
