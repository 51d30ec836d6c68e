"""The public face of the runtime."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Costs
from blockdraft.checkpoints import find_bundle
from blockdraft.engines.backends import open_backend, require_backend
from blockdraft.engines.setup import describe_setup
from blockdraft.engines.threads import available_threads
from blockdraft.errors import BlockdraftError, Spelling, as_flag
from blockdraft.options import Drafter, Options, require_count
from blockdraft.results import Chunk, Result
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.drafting.costs import CostModel
from blockdraft.runtime.drafting.int8 import Int8Drafter
from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.loading import default_roofline, load_drafter, load_verifier
from blockdraft.runtime.model.verifier import Verifier
from blockdraft.runtime.scheduling.answer import Answer
from blockdraft.runtime.scheduling.batcher import Batcher
from blockdraft.runtime.scheduling.inputs import for_scoring, paired, size_of, with_own_options
from blockdraft.runtime.scheduling.intake import Intake
from blockdraft.runtime.scheduling.job import Job
from blockdraft.runtime.scheduling.request import ignore
from blockdraft.runtime.scheduling.scheduler import Scheduler
from blockdraft.runtime.step import step
from blockdraft.text.documents import Reader
from blockdraft.text.loading import load_tokenizer
from blockdraft.text.prompt import Prompter
from blockdraft.text.tokenizer import LONG_TEXT
from blockdraft.windows import windows

Input = TypeVar("Input")


class Generator:
    """Threads and event loops may share one. Their inputs are batched together."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        backend: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        engine_dir: str | Path | None = None,
    ) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        self.threads = available_threads() if threads is None else threads
        require_count("threads", self.threads)
        self.tokenizer = load_tokenizer(bundle)
        opened = open_backend(
            bundle, backend, precision, self.threads, Path(engine_dir) if engine_dir else None
        )
        self.backend, self.precision, self.gpu = opened.name, opened.precision, opened.gpu
        self._release = weakref.finalize(self, self.gpu.device.close if self.gpu else lambda: None)
        try:
            self.verifier = verifier = load_verifier(bundle, opened)
            model = load_drafter(bundle, opened) if manifest.drafter else None
        except BaseException:
            self._release()
            raise
        limits = self.gpu.limits if self.gpu else None
        self.prompter = Prompter(manifest, self.tokenizer, limits, is_fused=opened.is_fused())
        self.setup = describe_setup(manifest, opened, self.threads)
        costs = CostModel.of(manifest, self.setup, default_roofline(opened))
        self.planner = Planner(costs, branching=verifier.exact_on_branches, is_packed=verifier.skips_padding)
        copy = CopyDrafter(self.tokenizer.variant(pretokenized=True))
        int8 = Int8Drafter(verifier) if opened.is_fused() and self.precision == "fp32" else None
        available = {name: drafter for name, drafter in {"model": model, "int8": int8}.items() if drafter}
        drafters: dict[str, Proposer | None] = {
            "auto": model or copy,
            "copy": copy,
            "none": None,
            **available,
        }
        self.scheduler = Scheduler(
            Batcher(verifier, partial(step, verifier, self.planner), {}),
            None if self.gpu else partial(_cloned_batcher, verifier, self.planner, [*available.values()]),
            survives_fork=self.threads == 1 or all(map(opened.is_fused, opened.engines)),
        )
        self.intake = Intake(bundle, self.setup, limits, self.tokenizer, self.prompter, drafters)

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
    ) -> Self:
        """Open a bundle, or a checkpoint, which is exported on first use, with a default task or prefix."""
        require_backend(backend)  # before an export that could not be used
        bundle = find_bundle(model, task=task, prefix=prefix, precision=precision or "fp32")
        return cls(bundle, backend=backend, precision=precision, threads=threads, engine_dir=engine_dir)

    def generate(self, texts: str | Iterable[str], options: Options | None = None) -> list[Result]:
        """One result for each text, in order. An input that fails has `error` set and affects no other."""
        return list(self.generate_iter(texts, options))

    def generate_iter(self, texts: str | Iterable[str], options: Options | None = None) -> Iterator[Result]:
        """As `generate`, reading `texts` a window at a time and yielding results as they are ready."""
        return self._generate(_listed(texts), self.intake.checked(options), self.intake.from_text)

    def generate_from_ids(self, sources: Iterable[list[int]], options: Options | None = None) -> list[Result]:
        """As `generate`, for sources that are the encoder's input already, special tokens included."""
        return list(self._generate(sources, self.intake.checked(options), self.intake.from_ids))

    def stream(self, text: str, options: Options | None = None) -> Iterator[Chunk]:
        """Text as it is accepted. The chunks join to the result's text. A bad input raises `InputError`."""
        [pair] = with_own_options([text], self.intake.checked(options))
        return self._stream(self.intake.from_text(*pair))

    def score(
        self, sources: str | Iterable[str], targets: str | Iterable[str], options: Options | None = None
    ) -> list[Result]:
        """For each pair, the target's `token_logprobs` under no rules, and their sum as `score`."""
        return list(self.score_iter(sources, targets, options))

    def score_iter(
        self, sources: str | Iterable[str], targets: str | Iterable[str], options: Options | None = None
    ) -> Iterator[Result]:
        """As `score`, reading a window at a time."""
        pairs = paired(_listed(sources), _listed(targets))
        return self._generate(pairs, self.intake.checked(for_scoring(options)), self.intake.from_pair)

    async def agenerate(self, texts: str | Iterable[str], options: Options | None = None) -> list[Result]:
        """`generate` for an event loop. Cancelling it frees its rows."""
        with await self.prepare(list(_listed(texts)), options) as job:
            results = {index: chunk.result async for index, chunk in job.chunks() if chunk.result}
        return [results[index] for index in range(len(results))]

    async def astream(self, text: str, options: Options | None = None) -> AsyncIterator[Chunk]:
        """`stream` for an event loop."""
        answers = await self._tokenise([text], options, self.intake.from_text)
        with Job(answers, self.scheduler, streamed=True) as job:
            async for _, chunk in job.chunks():
                yield chunk

    async def prepare(
        self,
        texts: list[str],
        options: Options | None = None,
        *,
        streamed: bool = False,
        spelling: Spelling = as_flag,
        on_source: Callable[[], None] = ignore,
        separated: bool = False,
        reader: Reader | None = None,
    ) -> Job:
        """Tokenise several inputs, to be awaited together. Their messages name options in this `spelling`.

        Another thread calls `on_source` for each beam or sample of each input or sentence. It may raise, to
        refuse the job. If `separated`, each hypothesis is an answer of the job.
        """

        def answer_for(text: str, own: Options, hook: Callable[[], None]) -> Answer:
            return self.intake.or_error(partial(self.intake.from_text, text, own, hook, reader))

        prepared = await self._tokenise(texts, options, answer_for, on_source)
        for answer in (each for first in prepared for each in (first, *first.others)):
            answer.spelling = spelling
        if separated:
            prepared = [answer for first in prepared for answer in first.separated()]
        return Job(prepared, self.scheduler, streamed=streamed)

    def drafter(self, choice: str | Drafter) -> Drafter | None:
        """The drafter that `Options(drafter=choice)` stands for."""
        return self.intake.drafter(choice)

    def use_costs(self, costs: Costs) -> None:
        """Plan drafts by these measured times, in place of the bundle's."""
        self.planner.costs = CostModel(costs, measured=True)

    def close(self) -> None:
        self.scheduler.close()
        self.intake.drafters = dict.fromkeys(self.intake.drafters)
        for name in ("planner", "verifier"):
            vars(self).pop(name, None)
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _tokenise(
        self,
        texts: list[str],
        options: Options | None,
        answer: Callable[[str, Options, Callable[[], None]], Answer],
        on_source: Callable[[], None] = ignore,
    ) -> list[Answer]:
        """In a thread, which stops at the next source once the caller has been cancelled."""
        self.scheduler.require_usable()
        abandoned = threading.Event()

        def check() -> None:
            if abandoned.is_set():
                raise BlockdraftError("Cancelled.")
            on_source()

        def answers() -> list[Answer]:
            return [answer(*pair, check) for pair in with_own_options(texts, self.intake.checked(options))]

        is_long = sum(20 + len(str(text)) for text in texts) + len(repr(options)) > LONG_TEXT
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self.scheduler.long_texts if is_long else None, answers
            )
        finally:
            abandoned.set()

    def _generate(
        self, inputs: Iterable[Input], options: Options, prepare: Callable[[Input, Options], Answer]
    ) -> Iterator[Result]:
        for window in windows(with_own_options(inputs, options), options.batch_size, size_of):
            answers = [self.intake.or_error(partial(prepare, *pair)) for pair in window]
            with self._submitted(answers) as batcher:
                for answer in answers:
                    while not answer.done:
                        batcher.advance()
                    yield answer.result()

    def _stream(self, answer: Answer) -> Iterator[Chunk]:
        with self._submitted([answer], in_order=True) as batcher:
            while (chunk := answer.next_chunk()) is None or chunk.result is None:
                if chunk is not None:
                    yield chunk
                if not answer.done:
                    batcher.advance()
        yield chunk

    @contextmanager
    def _submitted(self, answers: list[Answer], *, in_order: bool = False) -> Iterator[Batcher]:
        try:
            yield self.scheduler.submit(
                [req for answer in answers for req in answer.requests], in_order=in_order
            )
        finally:  # a caller that stops reading gives up its rows
            for answer in answers:
                answer.cancel()


def _cloned_batcher(verifier: Verifier, planner: Planner, drafters: list[Proposer]) -> Batcher:
    clone = verifier.clone()
    return Batcher(
        clone, partial(step, clone, planner.clone()), {drafter: drafter.clone(clone) for drafter in drafters}
    )


def _listed(texts: str | Iterable[str]) -> Iterable[str]:
    return [texts] if isinstance(texts, str) else texts
