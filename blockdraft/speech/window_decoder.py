"""The requests for one window: whether it holds speech, its text, and the times of its words."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from blockdraft.errors import InputError
from blockdraft.options import Options
from blockdraft.results import TranscriptChunk
from blockdraft.runtime.request import Request
from blockdraft.speech import checks
from blockdraft.speech.audio import Samples
from blockdraft.speech.features import POSITION
from blockdraft.speech.pauses import Loudness
from blockdraft.speech.whisper import Attempt, Opening, Task, Whisper, plain
from blockdraft.speech.words import TimedWord, split_words, token_starts

_TEMPERATURES = (0.2, 0.5, 0.8, 1.0)


class WindowDecoder:
    """It holds the window's encoding, which is large.

    `length` counts the samples before the cut, and `show` makes a chunk of an unfinished attempt.
    """

    def __init__(
        self,
        whisper: Whisper,
        samples: Samples,
        loudness: Loudness,
        length: int,
        options: Options,
        show: Callable[[Attempt], TranscriptChunk] | None,
    ) -> None:
        self._whisper, self._options, self._show = whisper, options, show
        self._source = whisper.source(samples, raw=options.raw)
        self._prompt = whisper.prompt_ids(options.prompt)
        self.loudness, self.length, self.passes = loudness, length, 0
        self.cut = -(-length // POSITION)

    def opening(self) -> Task[Opening]:
        request = yield from self._decoded(self._whisper.opening_request(self._source, self._options))
        return self._whisper.opening(request)

    def holds_speech(self, opening: Opening) -> Task[bool]:
        """In doubt, let the model write a little, with no prompt or language to lead it on."""
        if (verdict := checks.opens_as_speech(opening)) is not None:
            return verdict
        options = replace(plain(self._options), max_new_tokens=checks.TRIAL_TOKENS, logprobs=True)
        prefix = self._whisper.prefix(opening.language, options, [], timestamps=True)
        request = yield from self._decoded(
            self._whisper.text_request(self._source, prefix, options, timestamps=True)
        )
        return checks.reads_as_speech(opening, self._whisper.attempt(request))

    def raw_attempt(self, language: str) -> Task[Attempt]:
        return self._attempt(language, self._options, self._prompt, timestamps=False)

    def best_attempt(self, language: str, context: list[int]) -> Task[tuple[Attempt, bool]]:
        """Search until an attempt is sound. Return that, or else the best, and whether it is sound."""
        attempts: list[Attempt] = []
        for options, before in self._searches(context):
            attempt = yield from self._attempt(language, options, before, timestamps=True)
            if checks.is_sound(attempt, attempts):
                return attempt, True
            attempts.append(attempt)
        return checks.least_bad(attempts), False

    def timed_words(
        self, language: str, parts: list[list[int]], positions: int
    ) -> Task[list[list[TimedWord]]]:
        """Return the words of each part of an output, which was spoken within so many positions."""
        whisper = self._whisper
        indices = [[index for index, token in enumerate(part) if token < whisper.eos] for part in parts]
        ids = whisper.text_ids([*chain(*parts)])
        prefix = whisper.prefix(language, self._options, [], timestamps=False)
        request = yield from self._decoded(
            whisper.alignment_request(self._source, prefix, ids, self._options)
        )
        starts = token_starts(whisper.alignment(request, prefix)[:, :positions])
        starts += [positions] * (len(ids) + 1 - len(starts))  # The decoder may have had no room for them all.
        written, timed = "en" if whisper.translates(self._options) else language, []
        for part, own in zip(parts, indices, strict=True):
            words = split_words(whisper.text_ids(part), whisper.tokenizer, written)
            timed.append(
                [
                    TimedWord(text, own[first], *self.loudness.trimmed(starts[first], starts[last]))
                    for text, first, last in words
                ]
            )
            starts = starts[len(own) :]
        return timed

    def _searches(self, context: list[int]) -> Iterator[tuple[Options, list[int]]]:
        """Yield the caller's search, and then its fallbacks, each with the text that came before."""
        options = replace(self._options, logprobs=True)
        if context := context[max(len(self._prompt + context) - self._whisper.max_context, 0) :]:
            yield options, self._prompt + context
        yield options, self._prompt
        sampled = replace(options, num_beams=1, length_penalty=None, early_stopping=None, beta=1)
        for temperature in _TEMPERATURES:
            yield replace(sampled, temperature=temperature, seed=options.seed or 0), self._prompt

    def _attempt(
        self, language: str, options: Options, before: list[int], *, timestamps: bool
    ) -> Task[Attempt]:
        prefix = self._whisper.prefix(language, options, before, timestamps=timestamps)
        heard = range(self.loudness.distinct.start, min(self.loudness.distinct.stop, self.cut))
        request = self._whisper.text_request(
            self._source, prefix, options, timestamps=timestamps, heard=heard
        )
        return self._whisper.attempt((yield from self._decoded(request, self._show)))

    def _decoded(
        self, request: Request, show: Callable[[Attempt], TranscriptChunk] | None = None
    ) -> Task[Request]:
        try:
            while request.finish_reason is None:
                yield request
                if show and (attempt := self._whisper.attempt(request)).text:
                    yield show(attempt)
        finally:
            request.cancel()  # If it is unfinished, its caller has left.
        self.passes += request.verifier_passes
        if request.error:
            raise request.exception or InputError(request.error)
        return request
