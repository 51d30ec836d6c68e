import logging
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from blockdraft.files.layout import Layout, Record
from blockdraft.results import Result

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


def with_progress(items: list[Item]) -> Iterable[Item]:
    from tqdm import tqdm

    return tqdm(items, leave=False, disable=not sys.stderr.isatty())


class Tally:
    """A job's running totals. Adding a record also reports its warnings and errors."""

    def __init__(self, layout: Layout) -> None:
        self.failed = self._records = self._earlier = self._tokens = self._passes = 0
        self._layout, self._warnings = layout, Counter[str]()
        self._bar: Any = None
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    @contextmanager
    def shown(self, total: int | None) -> Iterator[None]:
        from tqdm import tqdm

        unit = f" {self._layout.noun}s"
        with tqdm(total=total, initial=self._earlier, unit=unit, leave=False, smoothing=0) as self._bar:
            yield

    def add_earlier(self, record: Record, *, failed: bool) -> None:
        self._earlier += 1
        self.failed += failed
        if failed:
            logger.warning("%s failed before the job was resumed.", self._layout.place(record))

    def add(self, record: Record, result: Result) -> None:
        for message in filter(None, [*result.warnings, result.error]):
            if self._bar is not None:
                self._bar.clear()
            logger.warning("%s: %s", self._layout.place(record), message)
        self._records += 1
        self.failed += result.error is not None
        self._warnings.update(result.warning_kinds)
        self._tokens += result.generated_tokens
        self._passes += result.verifier_passes
        if self._bar is not None:
            self._bar.update()

    def __str__(self) -> str:
        seconds = time.perf_counter() - self._started
        earlier = f" after {self._earlier:,} from before" * bool(self._earlier)
        kinds = ", ".join(f"{kind}: {count:,}" for kind, count in self._warnings.most_common())
        warnings = _counted(self._warnings.total(), "warning") + f" ({kinds})" * bool(kinds)
        return (
            f"{_counted(self._records, self._layout.noun)}{earlier} in {seconds:.1f} s: "
            f"{self._tokens / seconds:,.0f} tokens a second, "
            f"{self._tokens / max(self._passes, 1):.2f} tokens a pass, "
            f"{warnings}, {self.failed:,} failed."
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
