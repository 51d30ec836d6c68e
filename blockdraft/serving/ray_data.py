"""Decode large files on Ray Data, with one whole model in each worker."""

import logging
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow
import ray
from ray.data import ActorPoolStrategy, DataContext

from blockdraft.errors import BlockdraftError
from blockdraft.files.decoding import decode_records
from blockdraft.files.layout import Record
from blockdraft.generator import Generator
from blockdraft.options import Options
from blockdraft.results import Result
from blockdraft.serving.ray_cluster import Replica
from blockdraft.text.documents import Reader
from blockdraft.windows import windows


class _Worker:
    """Each row of a block is a window of records, pickled, since they may hold any JSON."""

    def __init__(self, replica: Replica, options: Options, reader: Reader | None) -> None:
        self._replica, self._options, self._reader = replica, options, reader
        self._generator: Generator | None = None

    def __call__(self, block: Any) -> Any:
        return _block([self._decode(pickle.loads(row)) for row in block["window"].to_pylist()])

    def _decode(self, window: list[Record]) -> list[tuple[Record, Result]] | BlockdraftError:
        replica = self._replica
        try:
            self._generator = self._generator or replica.load(replica.bundle(), replica.threads or 1)
            return list(decode_records(self._generator, iter(window), self._options, self._reader))
        except BlockdraftError as error:  # Returning it avoids Ray's traceback.
            return error


def decode_on_ray(
    replica: Replica, records: Iterator[Record], options: Options, workers: int, reader: Reader | None = None
) -> Iterator[tuple[Record, Result]]:
    """Yield results in order. The records first go into Ray's object store, which spills to disk."""
    replica, context = replica.placed(workers), DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    groups = windows(records, max(options.batch_size, 2), lambda record: len(record.text))
    blocks: list[Any] = [ray.put(_block([window])) for window in groups]
    if not blocks:
        return
    decoded = ray.data.from_arrow_refs(blocks).map_batches(
        _Worker,
        batch_size=None,
        batch_format="pyarrow",
        fn_constructor_args=(replica, options, reader),
        compute=ActorPoolStrategy(size=workers),
        **replica.resources(),
    )
    for row in decoded.iter_rows():
        if isinstance(window := pickle.loads(row["window"]), BlockdraftError):
            raise window
        yield from window


def _block(items: list[Any]) -> Any:
    return pyarrow.table({"window": [pickle.dumps(item) for item in items]})
