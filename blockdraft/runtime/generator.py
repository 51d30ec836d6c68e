"""The public face of the runtime."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Self, TypeVar

from blockdraft.bundle.folder import Bundle
from blockdraft.engines.backends import open_backend, require_backend
from blockdraft.engines.setup import describe_setup
from blockdraft.engines.threads import available_threads
from blockdraft.errors import BlockdraftError, InputError, OptionError
from blockdraft.runtime.copy_drafter import CopyDrafter
from blockdraft.runtime.costs import CostModel
from blockdraft.runtime.drafters import Drafter
from blockdraft.runtime.drafting import Planner
from blockdraft.runtime.loading import load_models
from blockdraft.runtime.models import find_bundle
from blockdraft.runtime.options import Options, require_count
from blockdraft.runtime.presets import apply_preset
from blockdraft.runtime.prompt import Prompt, Prompter, language_choice
from blockdraft.runtime.results import Chunk, Result
from blockdraft.runtime.scheduler import Scheduler
from blockdraft.runtime.sequence import Sequence
from blockdraft.runtime.text import load_tokenizer

logger = logging.getLogger(__name__)

Input = TypeVar("Input")

WINDOW_BATCHES = 8  # batches' worth of inputs that are read ahead and sorted by length


class Generator:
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
            self.verifier, model = load_models(manifest, opened)
        except BaseException:
            self._release()
            raise
        self.prompter = Prompter(
            manifest, self.tokenizer, self.gpu.limits.max_source_tokens if self.gpu else None
        )
        self.setup = describe_setup(manifest, opened, self.threads)
        self.planner = Planner(CostModel.of(manifest, self.setup))
        self._scheduler = Scheduler(
            self.verifier, self.planner, self.gpu.limits.max_batch_size if self.gpu else None
        )
        copy = CopyDrafter(self.tokenizer.variant(pretokenized=True))
        self._drafters: dict[str, Drafter | None] = {"auto": model or copy, "copy": copy, "none": None}
        if model is not None:
            self._drafters["model"] = model
        self._lock = threading.Lock()
        self._closed = False
        self._named_default_language = False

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
        """Open a bundle, or a checkpoint, which is exported with `task` or `prefix` on first use."""
        require_backend(backend)  # before an export that could not be used
        bundle = find_bundle(model, task=task, prefix=prefix, precision=precision or "fp32")
        return cls(bundle, backend=backend, precision=precision, threads=threads, engine_dir=engine_dir)

    def generate(self, texts: str | Iterable[str], options: Options | None = None) -> list[Result]:
        """One result for each text, in order. An input that fails has `error` set and harms no other."""
        return list(self.generate_iter(texts, options))

    def generate_iter(self, texts: str | Iterable[str], options: Options | None = None) -> Iterator[Result]:
        """As `generate`, reading `texts` a window at a time and yielding results as they are ready."""
        inputs = iter([texts] if isinstance(texts, str) else texts)
        return self._generate(inputs, self._checked(options), self._prepare)

    def generate_from_ids(self, sources: Iterable[list[int]], options: Options | None = None) -> list[Result]:
        """As `generate`, for sources that are the encoder's input already, special tokens included."""
        return list(self._generate(iter(sources), self._checked(options), self._prepare_ids))

    def stream(self, text: str, options: Options | None = None) -> Iterator[Chunk]:
        """Text as it is accepted. The chunks join to the result's text. A bad input raises `InputError`."""
        return self._stream(self._prepare(text, self._checked(options)))

    def drafter(self, choice: str | Drafter) -> Drafter | None:
        """The drafter that `Options(drafter=choice)` stands for."""
        if isinstance(choice, str) and choice not in self._drafters:
            raise OptionError(
                "This bundle has no trained drafter. Make one with `blockdraft train`, "
                f"or choose from: {', '.join(self._drafters)}."
            )
        return self._drafters[choice] if isinstance(choice, str) else choice

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._drafters = dict.fromkeys(self._drafters)
                del self._scheduler, self.planner, self.verifier
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked(self, options: Options | None) -> Options:
        """Refuse options that do not suit this model before any input is read."""
        options, manifest = options or Options(), self.bundle.manifest
        options = apply_preset(options, manifest, self.setup)
        self.drafter(options.drafter)
        if options.beta > manifest.model.candidates:
            raise OptionError(f"--beta is {options.beta}. Give at most {manifest.model.candidates}.")
        if options.pretokenized and manifest.model.family != "fairseq":
            raise OptionError("--pretokenized is for fairseq checkpoints alone. Leave it out.")
        if self.gpu is not None:
            self.gpu.limits.require_room(manifest, options.block_size, options.max_new_tokens)
        source, _ = language_choice(manifest.text.languages, options)
        if source != options.source_lang and not self._named_default_language:
            self._named_default_language = True
            logger.warning("Taking the source language to be %s; set it with --source-lang.", source)
        return options

    def _prepare(self, text: str, options: Options) -> Sequence | Result:
        if not isinstance(text, str):
            raise InputError(f"The source is of type {type(text).__name__}. Give a string.")
        if not text.strip():  # a model would invent something
            return Result(finish_reason="stop")
        return self._sequence(self.prompter.build(text, options), options)

    def _prepare_ids(self, source_ids: list[int], options: Options) -> Sequence:
        return self._sequence(self.prompter.from_ids(source_ids, options), options)

    def _sequence(self, prompt: Prompt, options: Options) -> Sequence:
        drafters = [self.drafter(options.drafter)]
        if options.drafter == "auto" and options.block_size is None and "model" in self._drafters:
            drafters.append(self.drafter("copy"))
        return Sequence(
            prompt, options, [it for it in drafters if it is not None], self.bundle.manifest.model
        )

    def _generate(
        self,
        inputs: Iterator[Input],
        options: Options,
        prepare: Callable[[Input, Options], Sequence | Result],
    ) -> Iterator[Result]:
        window = 1 if options.batch_size == 1 else options.batch_size * WINDOW_BATCHES
        while group := list(islice(inputs, window)):
            rows: list[Sequence | Result] = []
            for source in group:
                try:
                    rows.append(prepare(source, options))
                except InputError as error:
                    rows.append(Result(finish_reason="error", error=str(error)))
            sequences = [row for row in rows if isinstance(row, Sequence)]
            # Longest first: neighbours need little padding, and the cache never has to widen.
            with self._submitted(sorted(sequences, key=lambda it: -len(it.source_ids))):
                for row in rows:
                    while isinstance(row, Sequence) and row.finish_reason is None:
                        self._advance()
                    yield self._result(row) if isinstance(row, Sequence) else row

    def _stream(self, row: Sequence | Result) -> Iterator[Chunk]:
        sent_text = sent_ids = 0
        if isinstance(row, Sequence):
            tokenizer = self.tokenizer.variant(pretokenized=row.options.pretokenized)
            with self._submitted([row]):
                while True:
                    self._advance()
                    ids = row.output_ids
                    if row.finish_reason is not None:
                        break
                    if len(text := tokenizer.decode_settled(ids)) > sent_text:
                        yield Chunk(text[sent_text:], ids[sent_ids:])
                        sent_text, sent_ids = len(text), len(ids)
            row = self._result(row)
        yield Chunk(row.text[sent_text:], row.token_ids[sent_ids:], row)

    @contextmanager
    def _submitted(self, sequences: list[Sequence]) -> Iterator[None]:
        with self._open_scheduler() as scheduler:
            for sequence in sequences:
                scheduler.submit(sequence)
        try:
            yield
        finally:  # a caller that stops reading gives up its rows
            for sequence in sequences:
                if sequence.finish_reason is None:
                    sequence.finish("error", "Cancelled.")

    def _advance(self) -> None:
        with self._open_scheduler() as scheduler:
            scheduler.advance()

    @contextmanager
    def _open_scheduler(self) -> Iterator[Scheduler]:
        with self._lock:
            if self._closed:
                raise BlockdraftError("This Generator is closed. Load a new one.")
            yield self._scheduler

    def _result(self, sequence: Sequence) -> Result:
        assert sequence.finish_reason is not None
        ids = [] if sequence.error else sequence.output_ids
        return Result(
            text=self.tokenizer.variant(pretokenized=sequence.options.pretokenized).decode(ids),
            token_ids=ids,
            finish_reason=sequence.finish_reason,
            verifier_passes=sequence.verifier_passes,
            latency_ms=(sequence.finished_at - sequence.started_at) * 1000,
            warnings=sequence.warnings,
            error=sequence.error,
            eos_token=sequence.eos_token,
            drafted=[] if sequence.error else sequence.drafted,
        )
