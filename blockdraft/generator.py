"""The public face of Blockdraft: a model that is loaded, and the ways to ask it for results."""

import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Self, TypeVar

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Costs
from blockdraft.checkpoints import find_bundle
from blockdraft.engines.backends import open_backend, require_backend
from blockdraft.engines.budget import ThreadBudget
from blockdraft.errors import BlockdraftError, InputError, Spelling, as_flag
from blockdraft.options import Options
from blockdraft.results import Chunk, Result, Transcript, TranscriptChunk
from blockdraft.runtime.core import Runtime
from blockdraft.speech.audio import Audio
from blockdraft.speech.tasks import SpeechTasks
from blockdraft.submission import Submission
from blockdraft.text.answer import Answer
from blockdraft.text.documents import Reader
from blockdraft.text.inputs import for_scoring, paired, size_of, with_own_options
from blockdraft.text.loading import load_tokenizer
from blockdraft.text.match_keys import MatchKeys
from blockdraft.text.prompt import Prompter
from blockdraft.text.tasks import TextTasks
from blockdraft.text.tokenizer import LONG_TEXT
from blockdraft.windows import windows

Input = TypeVar("Input")
Value = TypeVar("Value")


class Generator:
    """Threads and event loops may share one. Their inputs are batched together."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        backend: str = "auto",
        precision: str | None = None,
        threads: int | ThreadBudget | None = None,
        engine_dir: str | Path | None = None,
        device_index: int = 0,
    ) -> None:
        budget = threads if isinstance(threads, ThreadBudget) else ThreadBudget(threads)
        self.bundle, self.threads = bundle, budget.threads
        self.tokenizer = load_tokenizer(bundle)
        opened = open_backend(
            bundle, backend, precision, budget, Path(engine_dir) if engine_dir else None, device_index
        )
        self.backend, self.setup, self.precision = opened.name, opened.setup, opened.setup.precision
        self.runtime = Runtime(opened, MatchKeys(self.tokenizer), self.tokenizer.pad, budget)
        self.prompter = Prompter(self.runtime, self.tokenizer)
        self.tasks = TextTasks(self.runtime, self.tokenizer, self.prompter)
        self.speech = SpeechTasks(self.runtime, self.tokenizer, self.prompter)

    @classmethod
    def load(
        cls,
        model: str | Path,
        *,
        backend: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        task: str | None = None,
        prefix: str | None = None,
        engine_dir: str | Path | None = None,
        device_index: int = 0,
    ) -> Self:
        """Open a bundle, or a checkpoint, which is exported on first use, with a default task or prefix."""
        require_backend(backend, device_index)  # before an export that could not be used
        bundle = find_bundle(model, task=task, prefix=prefix, precision=precision or "fp32")
        return cls(
            bundle,
            backend=backend,
            precision=precision,
            threads=threads,
            engine_dir=engine_dir,
            device_index=device_index,
        )

    def generate(self, texts: str | Iterable[str], options: Options | None = None) -> list[Result]:
        """Return a result for each text, in order. One that fails has `error` set and affects no other."""
        return list(self.generate_iter(texts, options))

    def generate_iter(
        self, texts: str | Iterable[str], options: Options | None = None, *, reader: Reader | None = None
    ) -> Iterator[Result]:
        """Read `texts` a window at a time, and yield the results of `generate` as they are ready."""
        task = partial(self.tasks.from_text, reader=reader)
        return self._generate(_listed(texts), self.tasks.checked(options), task)

    def generate_from_ids(self, sources: Iterable[list[int]], options: Options | None = None) -> list[Result]:
        """Decode sources that are the encoder's input already, special tokens included."""
        return list(self._generate(sources, self.tasks.checked(options), self.tasks.from_ids))

    def stream(self, text: str, options: Options | None = None) -> Iterator[Chunk]:
        """Yield text as it is accepted. The chunks join to the result's text. A bad input raises at once."""
        [pair] = with_own_options([text], self.tasks.checked(options))
        return self._stream(self.tasks.from_text(*pair))

    def score(
        self, sources: str | Iterable[str], targets: str | Iterable[str], options: Options | None = None
    ) -> list[Result]:
        """Return each target's `token_logprobs` under no rules, and their sum as `score`."""
        return list(self.score_iter(sources, targets, options))

    def score_iter(
        self, sources: str | Iterable[str], targets: str | Iterable[str], options: Options | None = None
    ) -> Iterator[Result]:
        """Read the pairs a window at a time, and yield the results of `score`."""
        pairs = paired(_listed(sources), _listed(targets))
        return self._generate(pairs, self.tasks.checked(for_scoring(options)), self.tasks.from_pair)

    def transcribe(self, audio: Audio | Iterable[Audio], options: Options | None = None) -> list[Transcript]:
        """Return a transcript of each file, or array at 16 kHz. One that fails affects no other."""
        results = {
            index: chunk.result for index, chunk in self.transcribe_iter(audio, options) if chunk.result
        }
        return [results[index] for index in range(len(results))]

    def transcribe_iter(
        self, audio: Audio | Iterable[Audio], options: Options | None = None, *, live: bool = False
    ) -> Iterator[tuple[int, TranscriptChunk]]:
        """Yield segments as they become final, with their recording's index. If `live`, tentative too."""
        return self.speech.submission(audio, options, live=live).chunks()

    async def atranscribe(
        self, audio: Audio | Iterable[Audio], options: Options | None = None
    ) -> list[Transcript]:
        """This is `transcribe` for an event loop. Cancelling it frees its rows."""
        chunks = self.speech.submission(audio, options).achunks()
        results = {index: chunk.result async for index, chunk in chunks if chunk.result}
        return [results[index] for index in range(len(results))]

    async def agenerate(self, texts: str | Iterable[str], options: Options | None = None) -> list[Result]:
        """This is `generate` for an event loop. Cancelling it frees its rows."""
        with await self.prepare(list(_listed(texts)), options) as submission:
            results = {
                index: got async for index, got in submission.achunks(lambda _, last: last.result) if got
            }
        return [results[index] for index in range(len(results))]

    async def astream(self, text: str, options: Options | None = None) -> AsyncIterator[Chunk]:
        """This is `stream` for an event loop."""
        answers = await self._tokenise([text], options, self.tasks.from_text)
        with Submission(answers, self.runtime, streamed=True) as submission:
            async for _, chunk in submission.achunks(lambda _, chunk: chunk):
                yield chunk

    async def prepare(
        self,
        texts: list[str],
        options: Options | None = None,
        *,
        streamed: bool = False,
        spelling: Spelling = as_flag,
        on_source: Callable[[], None] = lambda: None,
        on_answer: Callable[[Answer], None] = lambda answer: None,
        separated: bool = False,
        reader: Reader | None = None,
    ) -> Submission:
        """Tokenise several inputs, to be awaited together. Their messages name options in this `spelling`.

        Another thread calls `on_source` for each beam or sample of each sentence, and `on_answer` after each
        input. Either may raise, to refuse them all. If `separated`, each hypothesis is an answer of its own.
        """

        def answer_for(text: str, own: Options, hook: Callable[[], None]) -> Answer:
            answer = self._or_error(partial(self.tasks.from_text, on_source=hook, reader=reader), text, own)
            for each in (answer, *answer.others):
                each.spelling = spelling
            on_answer(answer)
            return answer

        prepared = await self._tokenise(texts, options, answer_for, on_source)
        if separated:
            prepared = [answer for first in prepared for answer in first.separated()]
        return Submission(prepared, self.runtime, streamed=streamed)

    def use_costs(self, costs: Costs) -> None:
        """Plan drafts by these measured times, in place of the bundle's."""
        self.runtime.planner.use_costs(costs)

    def close(self) -> None:
        self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _tokenise(
        self,
        texts: list[str],
        options: Options | None,
        task: Callable[[str, Options, Callable[[], None]], Answer],
        on_source: Callable[[], None] = lambda: None,
    ) -> list[Answer]:
        """This works in a thread, which stops at the next text or source once the caller is cancelled."""
        abandoned = threading.Event()

        def unless_abandoned(then: Callable[[], Value]) -> Value:
            if abandoned.is_set():
                raise BlockdraftError("Cancelled.")
            return then()

        def answers() -> list[Answer]:
            pairs = with_own_options(texts, self.tasks.checked(options))
            hook = partial(unless_abandoned, on_source)
            return [unless_abandoned(partial(task, *pair, hook)) for pair in pairs]

        import asyncio  # It takes megabytes, which a blocking caller does not need.

        is_long = sum(20 + len(str(text)) for text in texts) + len(repr(options)) > LONG_TEXT
        pool = long_text_pool(os.getpid()) if is_long else None
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, answers)
        finally:
            abandoned.set()

    def _generate(
        self, inputs: Iterable[Input], options: Options, task: Callable[[Input, Options], Answer]
    ) -> Iterator[Result]:
        for window in windows(with_own_options(inputs, options), options.batch_size, size_of):
            answers, results = [self._or_error(task, *pair) for pair in window], dict[int, Result]()
            with Submission(answers, self.runtime, streamed=False) as submission:
                chunks = submission.chunks()
                for index in range(len(answers)):
                    while index not in results:
                        finished, last = next(chunks)
                        assert last.result is not None
                        results[finished] = last.result
                    yield results.pop(index)

    def _stream(self, answer: Answer) -> Iterator[Chunk]:
        with Submission([answer], self.runtime, streamed=True) as submission:
            for _, chunk in submission.chunks():
                yield chunk

    def _or_error(self, task: Callable[[Input, Options], Answer], given: Input, options: Options) -> Answer:
        try:
            return task(given, options)
        except InputError as error:
            return Answer([], self.tokenizer, options, [], error=error.args[0])


@cache
def long_text_pool(process: int) -> ThreadPoolExecutor:
    """One thread of each process tokenises all long texts, so they cannot fill the pool of short ones."""
    return ThreadPoolExecutor(1, "blockdraft-text")


def _listed(texts: str | Iterable[str]) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts
