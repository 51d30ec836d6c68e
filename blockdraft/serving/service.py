"""What a server's models share: the key, the limits, the threads and the metrics."""

import asyncio
import gc
import hmac
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.engines.backends import require_backend
from blockdraft.engines.budget import ThreadBudget
from blockdraft.errors import BlockdraftError, OptionError, as_flag, summarise, worded
from blockdraft.options import SPEECH_OPTIONS, TEXT_OPTIONS, Options
from blockdraft.serving.errors import ApiError
from blockdraft.serving.heap import keep_small
from blockdraft.serving.metrics import Metrics
from blockdraft.serving.models import Model, Models, ModelSource, named
from blockdraft.serving.request_log import RequestLog
from blockdraft.serving.settings import API_KEY_VARIABLE, Settings

_LARGEST_UPLOADS = 16  # The open uploads may together be as large as so many at the limit.


class Service:
    """It is used from one event loop, so its counts need no lock."""

    def __init__(self, sources: Sequence[ModelSource], settings: Settings) -> None:
        self.settings, self.metrics, self._budget = settings, Metrics(), ThreadBudget(sources[0].threads)
        # This is checked before an export that could not be used.
        require_backend(sources[0].backend, sources[0].device_index)
        self.log = RequestLog(settings.request_log) if settings.request_log else None
        self.draining = self._warm = False
        self.requests = self._inputs = self._upload_bytes = 0
        self.metrics.open_requests.set_function(lambda: self.requests)
        self.metrics.open_inputs.set_function(lambda: self._inputs)
        self._users = Counter[Model]()  # It counts the open requests that hold each model.
        self._reloading, self._closed = asyncio.Lock(), threading.Event()
        with ExitStack() as on_failure:
            models = []
            on_failure.callback(self._closed.set)
            keep_small(until=self._closed)
            opened = named(sources).values()
            self._has_both_kinds = len({bool(bundle.manifest.speech) for _, bundle in opened}) > 1
            for source, bundle in opened:
                models.append(self._load(source, bundle, is_one_of_several=len(sources) > 1))
                on_failure.enter_context(models[-1].generator)
            on_failure.pop_all()
        self.models = Models(models)

    def warm_up(self) -> None:
        for model in self.models:
            self._warm_up(model)
        self._warm = True

    async def reload(self) -> list[str]:
        """Switch each model that has changed or failed, one at a time, and return what there is to say.

        An open request finishes on the version with which it began, and the last to do so frees it.
        """
        said = []
        async with self._reloading:
            for old in self.models:
                try:
                    new = await asyncio.to_thread(self._successor, old)
                except Exception as error:  # Whatever is wrong with a new bundle, the old one must serve on.
                    self.metrics.reloads.labels(old.name, "failed").inc()
                    said.append(f"Could not reload {old.name}, so its old version goes on. {_cause(error)}")
                    continue
                if new is not None:
                    self.models = Models([new if model is old else model for model in self.models])
                    self._close_if_unused(old)
                    self.metrics.reloads.labels(old.name, "loaded").inc()
                    said.append(f"Reloaded {old.name}.")
        return said or ["No bundle has changed."]

    def close(self) -> None:
        self._closed.set()
        for model in self.models:
            model.generator.close()
        if self.log:
            self.log.close()

    @property
    def state(self) -> str:
        return "failed" if any(model.has_failed for model in self.models) else self._phase

    def state_of(self, model: Model) -> str:
        return "failed" if model.has_failed else self._phase

    def has_key(self, header: str | None, scheme: str = "Bearer") -> bool:
        named, _, given = (header or "").partition(" ")
        return (key := self.settings.api_key) is None or (
            named.lower() == scheme.lower()
            and hmac.compare_digest(given.strip().encode("latin-1"), key.strip().encode())
        )

    def authorise(self, header: str | None, scheme: str = "Bearer") -> None:
        if not self.has_key(header, scheme):
            message = f"Send the server's {API_KEY_VARIABLE} as `Authorization: {scheme} KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    @contextmanager
    def request_slot(self) -> Iterator[Models]:
        """Yield the models as they are now. None of them is closed until the slot is given up."""
        if self._phase != "ready":
            raise ApiError(503, f"The server is not ready: {self._phase}. Try again, or try another.")
        if self.requests >= self.settings.max_requests:
            raise ApiError(
                429, f"The server has {self.requests} requests open, its limit. Try again shortly."
            )
        self.requests += 1
        self._users.update(models := self.models)
        try:
            yield models
        finally:
            self.requests -= 1
            self._users -= Counter(models)
            for model in models:
                self._close_if_unused(model)

    @contextmanager
    def input_slots(self, count: int) -> Iterator[None]:
        if self._inputs + count > (limit := self.settings.max_queued_inputs):
            raise ApiError(429, f"The server's queue of {limit} inputs is full. Try again shortly.")
        self._inputs += count
        try:
            yield
        finally:
            self._inputs -= count

    @contextmanager
    def upload_room(self, size: int) -> Iterator[None]:
        if self._upload_bytes + size > (limit := _LARGEST_UPLOADS * self.settings.max_upload_bytes):
            raise ApiError(
                429, f"The server's room for {limit:,} bytes of uploads is full. Try again shortly."
            )
        self._upload_bytes += size
        try:
            yield
        finally:
            self._upload_bytes -= size

    @property
    def _phase(self) -> str:
        return "draining" if self.draining else "ready" if self._warm else "warming up"

    def _load(self, source: ModelSource, bundle: Bundle, *, is_one_of_several: bool = False) -> Model:
        """Among models of both kinds, a flag that only one kind takes is not given to the other."""
        foreign = (TEXT_OPTIONS if bundle.manifest.speech else SPEECH_OPTIONS) * self._has_both_kinds
        options = replace(self.settings.options, **{name: getattr(Options, name) for name in foreign})
        try:
            return Model(source, bundle, self._budget, replace(self.settings, options=options))
        except OptionError as error:
            if not is_one_of_several:
                raise
            message = f"The flags apply to every model, and do not suit {source.name}. {_cause(error)}"
            raise OptionError(message) from error

    def _warm_up(self, model: Model) -> None:
        model.warm_up()
        model.generator.runtime.loop.on_step = self.metrics.of(model.name).batch_size.observe

    def _successor(self, old: Model) -> Model | None:
        """A manifest holds the checksum of every file, so a bundle has changed only if that has."""
        bundle = old.source.bundle()
        if bundle.manifest == old.generator.bundle.manifest and not old.has_failed:
            return None
        new = self._load(old.source, bundle)
        try:
            self._warm_up(new)
            if failure := new.generator.runtime.failure:
                raise failure
        except BaseException:
            new.generator.close()
            raise
        return new

    def _close_if_unused(self, model: Model) -> None:
        if model not in self._users and model not in self.models:
            asyncio.get_running_loop().run_in_executor(None, _free, model)


def _free(model: Model) -> None:
    model.generator.close()
    gc.collect()  # Its finished requests form cycles, which would keep its weights for minutes.


def _cause(error: Exception) -> str:
    if isinstance(error, OptionError):
        return worded(error.message, as_flag)
    return (
        str(error) if isinstance(error, BlockdraftError) else f"{type(error).__name__}: {summarise(error)}."
    )
