"""The runtime's face: it makes requests from sources, and hands them to its loop."""

import os
import weakref
from collections.abc import Mapping

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Manifest, Rules
from blockdraft.engines.backends import Backend
from blockdraft.engines.budget import ThreadBudget
from blockdraft.engines.rows import Source
from blockdraft.errors import BlockdraftError, ClosedError, OptionError
from blockdraft.options import DecodingOptions
from blockdraft.runtime import settings
from blockdraft.runtime.drafting.base import CallerDrafter, Proposer
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.drafting.int4 import Int4Drafter
from blockdraft.runtime.drafting.lookahead import LookaheadDrafter
from blockdraft.runtime.drafting.networks import network_drafter
from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.loop import CLOSED, Loop
from blockdraft.runtime.request import Request
from blockdraft.runtime.search.base import Search
from blockdraft.runtime.search.beam import BeamSearch
from blockdraft.runtime.search.greedy import GreedySearch
from blockdraft.runtime.search.rules import Grammar, Guide, RuleBook
from blockdraft.runtime.search.sampling import SamplingSearch
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.sources import SourceLimits

_LOOKAHEAD = LookaheadDrafter()
_MISSING = {
    "model": "This bundle has no trained drafter. Make one with `blockdraft train`",
    "int4": "The int4 drafter runs on the fused CPU engine. Decode on that",
}


class Runtime:
    def __init__(
        self, backend: Backend, match_keys: Mapping[int, int], pad: int | None, budget: ThreadBudget
    ) -> None:
        """Take over the backend, and close it in the end. `match_keys` are the copy drafter's."""
        self.backend, self.bundle, self.setup = backend, backend.bundle, backend.setup
        verifier = backend.engines["verifier"]
        self.capabilities = verifier.capabilities
        self.sources = SourceLimits(self.bundle.manifest.model, self.capabilities, pad)
        self.planner = Planner(*backend.costs(), self.capabilities)
        self.drafters: dict[str, Proposer] = {"copy": CopyDrafter(match_keys)}
        if decoder := verifier.self_drafter():
            self.drafters["int4"] = Int4Drafter(decoder)
        self._start_loop(budget)
        try:
            if engine := backend.engines.get("drafter"):
                self.drafters["model"] = network_drafter(engine, self.bundle)
            self.loop.run_alone(backend.check)
        except BaseException:
            self.close()
            raise

    @property
    def loop(self) -> Loop:
        """Threads do not survive a fork, so a child process gets a loop of its own."""
        if not self._finaliser.alive:
            raise ClosedError(CLOSED)
        if self._loop.process != os.getpid():
            if not all(engine.capabilities.survives_fork for engine in self.backend.engines.values()):
                raise BlockdraftError(
                    "This Generator was loaded before a fork, which its threads do not survive. Load it in "
                    "the child process (for gunicorn, without --preload), or use the fused CPU engine."
                )
            self._start_loop(ThreadBudget(self.setup.threads))
        return self._loop

    @property
    def failure(self) -> BaseException | None:
        """Return what left the engine unusable, if anything has."""
        return self._loop.failure

    def checked(self, options: settings.Given, rules: Rules, task: Bundle) -> settings.Given:
        """Complete the options for a task's view of the bundle, or refuse them before any input is read."""
        options = settings.with_preset(options, task.manifest, self.setup)
        settings.require_support(options, rules, task, self.capabilities)
        self._drafters_for(options)
        return settings.with_beam_settings(options, task.manifest, self.capabilities)

    def request(
        self,
        source: Source,
        rules: Rules,
        options: DecodingOptions,
        task: Manifest,
        prefix: tuple[int, ...] = (),
        guide: Guide | None = None,
        *,
        grammar: Grammar | None = None,
        aligned: bool = False,
    ) -> Request:
        """Make a request from options that have been `checked`. Its output starts with `prefix`."""
        book = RuleBook(rules, source.ids, task.model, prefix, guide, grammar)
        on_host = guide is not None or settings.needs_all_logits(options, rules, task, self.capabilities)

        def new_search() -> Search:
            sequence = Sequence(source, book, options, aligned=aligned)
            if options.uses_beams:
                return BeamSearch(sequence, on_host=on_host, renormalise=settings.renormalises(options, task))
            return SamplingSearch(sequence) if options.samples else GreedySearch(sequence, on_host=on_host)

        drafters = self._drafters_for(options)
        return Request(new_search, [] if options.uses_beams else drafters)

    def prepare_drafters(self, options: DecodingOptions) -> None:
        """Pack the 4-bit drafter's weights now, if these options may use them."""
        for drafter in [] if options.uses_beams else self._drafters_for(options):
            if isinstance(drafter, Int4Drafter):
                drafter.decoder.prepare()

    def close(self) -> None:
        """End the loop, and let go of the weights even if the caller keeps this object."""
        if self._finaliser.alive:
            self._finaliser()
            del self.backend, self.planner, self.drafters

    def _start_loop(self, budget: ThreadBudget) -> None:
        self._loop = Loop(self.backend, self.planner, budget)
        self._finaliser = weakref.finalize(self, self._loop.close)

    def _drafters_for(self, options: DecodingOptions) -> list[Proposer]:
        if not self._finaliser.alive:
            raise ClosedError(CLOSED)
        if not isinstance(choice := options.drafter, str):
            return [choice if isinstance(choice, Proposer) else CallerDrafter(choice)]
        if choice == "auto":
            return self._automatic_drafters(options)
        if choice == "none":
            return []
        if (choice := "int4" if choice == "int8" else choice) not in self.drafters:
            choices = ", ".join(["auto", "none", *self.drafters])
            raise OptionError(f"{_MISSING[choice]}, or choose from: {choices}.", "drafter")
        return [self.drafters[choice]]

    def _automatic_drafters(self, options: DecodingOptions) -> list[Proposer]:
        drafters = [self.drafters[name] for name in ("model", "copy") if name in self.drafters]
        is_relaxed, spec = options.beta > 1, self.bundle.manifest.drafter
        # At a fixed block, relaxed verification and the paper's drafter are the paper's algorithm: one chain.
        if options.block_size and (is_relaxed or (spec and spec.kind == "fairseq")):
            return drafters[:1]
        if is_relaxed:  # Lookahead's guesses are too poor to be let through.
            return drafters
        drafters.append(_LOOKAHEAD)
        if "int4" in self.drafters and not (options.block_size or options.samples):
            drafters.append(self.drafters["int4"])  # It is expensive, so it must be right.
        return drafters
