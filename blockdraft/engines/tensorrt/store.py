"""Engines on disk, each beside a record of what it was built from and for."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from blockdraft.bundle.contract import Tensor
from blockdraft.bundle.folder import Bundle, checksum
from blockdraft.bundle.manifest import File
from blockdraft.engines.gpu.limits import Limits, Role, models_of
from blockdraft.errors import EngineError

ANY_GPU = "any RTX GPU"  # TensorRT-RTX compiles for the card when the engine is loaded
REVISION = 2  # of what `compile` does to a graph. Older engines still load, and `build` replaces them

Profile = dict[str, tuple[int, int, int]]  # the min, opt and max size of each axis


class Record(msgspec.Struct, frozen=True, kw_only=True):
    graph: str  # its checksum, which covers the name, and so the checksum, of its weights
    version: str
    gpu: str
    limits: Limits
    profile: Profile
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    size: int
    xxh3: str
    revision: int = 1


@dataclass(frozen=True)
class Store:
    """The engines of one bundle, precision, library and kind of GPU: `ROOT/BACKEND/GPU/NAME.engine`."""

    bundle: Bundle
    precision: str
    backend: str
    version: str
    gpu: str
    engine_dir: Path | None

    @staticmethod
    def root(bundle: Bundle, engine_dir: Path | None) -> Path:
        return engine_dir or bundle.folder / "engines"

    @property
    def folder(self) -> Path:
        return self.root(self.bundle, self.engine_dir) / self.backend / _slug(self.gpu)

    def graphs(self) -> dict[Path, tuple[Role, File]]:
        """Each engine's path and its graph, the encoder before the decoder."""
        return {
            self.folder / f"{role}-{part}-{self.precision}.engine": (role, getattr(graphs, part))
            for role, graphs in models_of(self.bundle.manifest, self.precision).items()
            for part in ("encoder", "decoder")
        }

    def runtime_cache(self, engine: Path, gpu: str) -> Path:
        """The kernels that TensorRT-RTX has compiled for one kind of card."""
        return engine.with_suffix(f".{_slug(gpu)}.cache")

    def record(self, engine: Path) -> Record:
        """An engine's record, once the engine is known to be intact and to suit this machine and graph."""
        if not engine.exists():
            others = sorted(path.parent.name for path in self.folder.parent.glob(f"*/{engine.name}"))
            built = f", only for {', '.join(others)}" if others else f" in {self.folder.parent}"
            raise self.refusal(f"There is no {engine.name} for {self.gpu}{built}")
        try:
            record = msgspec.json.decode(engine.with_suffix(".json").read_bytes(), type=Record)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise self.refusal(f"The record of {engine} is missing or damaged") from error
        for subject, theirs, ours in (
            ("on", record.gpu, self.gpu),
            (f"with {self.backend}", record.version, self.version),
            ("from the graph", record.graph, self.graphs()[engine][1].xxh3),
        ):
            if theirs != ours:
                raise self.refusal(f"{engine} was built {subject} {theirs}, and this is {ours}")
        if (size := engine.stat().st_size) != record.size:
            raise self.refusal(f"{engine} has {size:,} bytes instead of {record.size:,}")
        if checksum(engine) != record.xxh3:
            raise self.refusal(f"{engine} does not match its checksum")
        return record

    def records(self) -> dict[Path, Record]:
        records = {engine: self.record(engine) for engine in self.graphs()}
        if len({record.limits for record in records.values()}) > 1:
            raise self.refusal(f"The engines in {self.folder} were built for different limits")
        return records

    def refusal(self, cause: str) -> EngineError:
        command = ["blockdraft", "build", self.bundle.folder, "--backend", self.backend]
        command += [
            "--precision",
            self.precision,
            *(["--engine-dir", self.engine_dir] if self.engine_dir else []),
        ]
        return EngineError(f"{cause}. Run: {shlex.join(map(str, command))}")


def _slug(gpu: str) -> str:
    return "-".join(re.findall(r"\w+", gpu.lower()))
