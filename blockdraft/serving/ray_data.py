"""Decode large files and many recordings on Ray Data, with one whole model in each worker."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow
import ray
from ray.data import ActorPoolStrategy, DataContext

from blockdraft.errors import BlockdraftError
from blockdraft.files.decoding import decode_records
from blockdraft.files.layout import Record
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result, Transcript
from blockdraft.serving.ray_cluster import Replica
from blockdraft.text.documents import Reader
from blockdraft.windows import windows

Item = TypeVar("Item")
Value = TypeVar("Value")


class _Worker:
    """Each row of a block is an item of work, pickled, since records may hold any JSON."""

    def __init__(self, replica: Replica, work: Callable[[Generator, Any], Iterable[Any]]) -> None:
        self._replica, self._work = replica, work
        self._generator: Generator | None = None

    def __call__(self, block: Any) -> Any:
        return _block([self._do(pickle.loads(row)) for row in block["item"].to_pylist()])

    def _do(self, item: Any) -> list[Any] | BlockdraftError:
        replica = self._replica
        try:
            self._generator = self._generator or replica.load(replica.bundle(), replica.threads or 1)
            return list(self._work(self._generator, item))
        except BlockdraftError as error:  # Returning it avoids Ray's traceback.
            return error


def decode_on_ray(
    replica: Replica, records: Iterator[Record], options: Options, workers: int, reader: Reader | None = None
) -> Iterator[tuple[Record, Result]]:
    """Yield results in order. The records first go into Ray's object store, which spills to disk."""
    groups = windows(records, max(options.batch_size, 2), lambda record: len(record.text))
    return _spread(
        replica,
        lambda generator, group: decode_records(generator, iter(group), options, reader),
        groups,
        workers,
    )


def transcribe_on_ray(
    replica: Replica, paths: list[Path], options: Options, workers: int
) -> Iterator[Transcript]:
    """Yield transcripts in order. The recordings must be at the same paths on every node."""
    work = partial(Generator.transcribe, options=options)
    return _spread(replica, work, [path.absolute() for path in paths], workers)


def _spread(
    replica: Replica, work: Callable[[Generator, Item], Iterable[Value]], items: Iterable[Item], workers: int
) -> Iterator[Value]:
    replica, context = replica.placed(workers), DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    blocks: list[Any] = [ray.put(_block([item])) for item in items]
    if not blocks:
        return
    done = ray.data.from_arrow_refs(blocks).map_batches(
        _Worker,
        batch_size=None,
        batch_format="pyarrow",
        fn_constructor_args=(replica, work),
        compute=ActorPoolStrategy(size=workers),
        **replica.resources(),
    )
    for row in done.iter_rows():
        if isinstance(values := pickle.loads(row["item"]), BlockdraftError):
            raise values
        yield from values


def _block(items: list[Any]) -> Any:
    return pyarrow.table({"item": [pickle.dumps(item) for item in items]})
