"""A model being served: whether it is ready, and how much work it has taken on."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from blockdraft.generator import Generator
from blockdraft.serving.errors import ApiError
from blockdraft.serving.metrics import Metrics
from blockdraft.serving.settings import API_KEY_VARIABLE, Settings
from blockdraft.text.directions import Directions, with_direction
from blockdraft.text.prompt import with_any_language

_WARM_UP = ("The ferry leaves at noon.", "Tickets are sold on board, and the café opens soon after.")


class Service:
    """Used from one event loop, so its counts need no lock."""

    def __init__(self, generator: Generator, settings: Settings) -> None:
        bundle = generator.bundle
        # A default language becomes a default task, which a request can then replace by either.
        settings = replace(settings, options=with_direction(bundle, settings.options))
        self.generator, self.settings, self.metrics = generator, settings, Metrics()
        self.name = settings.name or bundle.folder.resolve().name
        self._aliases = {self.name, str(bundle.folder), bundle.manifest.origin.name}
        self.max_tokens = max(
            settings.max_tokens, settings.options.max_new_tokens or bundle.manifest.rules.max_new_tokens
        )
        self.draining = self._warm = False
        self.requests = self._inputs = 0
        self.metrics.open_requests.set_function(lambda: self.requests)
        self.metrics.open_inputs.set_function(lambda: self._inputs)
        # Refused now, rather than at every request.
        self._warm_up_options = generator.tasks.checked(with_any_language(bundle.manifest, settings.options))
        self.directions = Directions(bundle, settings.options)

    def warm_up(self) -> None:
        self.generator.generate(
            _WARM_UP,
            replace(self._warm_up_options, max_new_tokens=min(8, self.max_tokens), min_new_tokens=None),
        )
        self.generator.runtime.loop.on_step = self.metrics.batch_size.observe
        self._warm = True

    @property
    def state(self) -> str:
        if self.generator.runtime.failure is not None:
            return "failed"
        return "draining" if self.draining else "ready" if self._warm else "warming up"

    def authorise(self, header: str | None, scheme: str = "Bearer") -> None:
        named, _, given = (header or "").partition(" ")
        if (key := self.settings.api_key) and not (
            named.lower() == scheme.lower()
            and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        ):
            raise ApiError(
                401,
                f"Send the server's {API_KEY_VARIABLE} as `Authorization: {scheme} KEY`.",
                code="invalid_api_key",
            )

    def require_name(self, name: str) -> None:
        if name not in self._aliases:
            raise ApiError(
                404,
                f"This server has the model {self.name!r} alone. Ask for that.",
                "model",
                "model_not_found",
            )

    @contextmanager
    def request_slot(self) -> Iterator[None]:
        if self.state != "ready":
            raise ApiError(503, f"The server is not ready: {self.state}. Try again, or try another.")
        if self.requests >= self.settings.max_requests:
            raise ApiError(
                429, f"The server has {self.requests} requests open, its limit. Try again shortly."
            )
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextmanager
    def input_slots(self, count: int) -> Iterator[None]:
        if self._inputs + count > (limit := self.settings.max_queued_inputs):
            raise ApiError(429, f"The server's queue of {limit} inputs is full. Try again shortly.")
        self._inputs += count
        try:
            yield
        finally:
            self._inputs -= count
