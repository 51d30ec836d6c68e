"""Engines on disk, each beside a record of what it was built from and for."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from blockdraft.bundle.contract import Tensor
from blockdraft.bundle.folder import Bundle, checksum
from blockdraft.bundle.manifest import File
from blockdraft.engines.gpu.limits import Limits, Role, models_of
from blockdraft.engines.names import GRAPH_FORMS
from blockdraft.errors import EngineError, as_flag

ANY_GPU = "any RTX GPU"  # TensorRT-RTX compiles for the card when the engine is loaded
REVISION = 3  # This counts changes to `rewrites`. Older engines still load, and `build` replaces them.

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
    form: str = "full"

    def __post_init__(self) -> None:
        if self.form not in GRAPH_FORMS:
            raise ValueError("the form is unknown")


@dataclass(frozen=True)
class Store:
    """The engines of one bundle, precision, library and kind of GPU: `ROOT/BACKEND/GPU/NAME.engine`."""

    bundle: Bundle
    precision: str
    backend: str
    version: str
    gpu: str
    engine_dir: Path | None
    device_index: int = 0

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

    def forms(self, engine: Path) -> list[str]:
        """Return the forms that differ for this engine. Only a verifier's decoder slices its cache."""
        count = 1 if self.precision == "fp32" else 3 if engine.name.startswith("verifier-decoder") else 2
        return list(GRAPH_FORMS)[:count]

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
        return EngineError(f"{cause}. Run: {self._build_command()}")

    def plainer_build(self, records: dict[Path, Record]) -> str | None:
        """Return the command that builds the verifier's next form, if it has one, for the same limits."""
        verifier = list(records.items())[:2]
        if all(record.form == self.forms(engine)[-1] for engine, record in verifier):
            return None
        record, forms = verifier[1][1], list(GRAPH_FORMS)  # The decoder has all of the forms.
        plainer = forms[min(forms.index(record.form) + 1, len(forms) - 1)]
        usual = msgspec.structs.asdict(Limits.of(self.bundle.manifest))
        limits = {
            name: size for name, size in msgspec.structs.asdict(record.limits).items() if size != usual[name]
        }
        return self._build_command(**limits, graphs=plainer)

    def _build_command(self, **flags: object) -> str:
        own = {"backend": self.backend, "precision": self.precision, "engine_dir": self.engine_dir}
        given = own | {"device_index": self.device_index} | flags
        words = [word for name, value in given.items() if value for word in (as_flag(name), str(value))]
        return shlex.join(["blockdraft", "build", str(self.bundle.folder), *words])


def plainest_form(bundle: Bundle, backend: str, engine_dir: Path | None) -> str:
    """Return the plainest form that any of the bundle's engines has needed."""
    forms = {"full"}
    for path in (Store.root(bundle, engine_dir) / backend).glob("*/verifier-*.json"):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            forms.add(msgspec.json.decode(path.read_bytes(), type=Record).form)
    return max(forms, key=list(GRAPH_FORMS).index)


def _slug(gpu: str) -> str:
    return "-".join(re.findall(r"\w+", gpu.lower()))
