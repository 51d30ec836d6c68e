"""The requests for one window: whether it holds speech, its text, and the times of its words."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from blockdraft.errors import InputError
from blockdraft.options import Options
from blockdraft.results import TranscriptChunk
from blockdraft.runtime.request import Request
from blockdraft.speech import checks
from blockdraft.speech.audio import Samples
from blockdraft.speech.pauses import Loudness
from blockdraft.speech.whisper import Attempt, Opening, Task, Whisper, plain
from blockdraft.speech.words import token_starts

_TEMPERATURES = (0.2, 0.5, 0.8, 1.0)


class WindowDecoder:
    """It holds the window's encoding, which is large. `show` makes a chunk of an unfinished attempt."""

    def __init__(
        self,
        whisper: Whisper,
        samples: Samples,
        options: Options,
        show: Callable[[Attempt], TranscriptChunk] | None,
    ) -> None:
        self._whisper, self._options, self._show = whisper, options, show
        self._source, self._prompt = whisper.source(samples), whisper.prompt_ids(options.prompt)
        self.loudness, self.length, self.passes = Loudness(samples), len(samples), 0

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

    def token_starts(self, language: str, ids: list[int], positions: int) -> Task[list[int]]:
        """Return the position at which each of these text tokens starts, and that at which the last ends."""
        prefix = self._whisper.prefix(language, self._options, [], timestamps=False)
        request = yield from self._decoded(
            self._whisper.alignment_request(self._source, prefix, ids, self._options)
        )
        starts = token_starts(self._whisper.alignment(request, prefix)[:, :positions])
        return starts + [positions] * (
            len(ids) + 1 - len(starts)
        )  # The decoder may have had no room for all.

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
        request = self._whisper.text_request(
            self._source, prefix, options, timestamps=timestamps, heard=self.loudness.distinct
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
