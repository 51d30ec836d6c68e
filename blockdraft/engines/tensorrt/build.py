"""Building a bundle's engines. Each is compiled in a child process, because the builder can crash."""

import logging
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from blockdraft.bundle.contract import Tensor
from blockdraft.bundle.folder import Bundle, checksum
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.engines.gpu.limits import Limits, models_of
from blockdraft.engines.names import MODULES
from blockdraft.engines.precision import choose_precision
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.store import ANY_GPU, REVISION, Profile, Record, Store
from blockdraft.errors import EngineError, OptionError
from blockdraft.extras import require_extra

logger = logging.getLogger(__name__)

_OPT_SIZES = {
    "batch": 1,
    "source": 64,
    "block": 16,
    "window": 64,
}  # the other axes always have their largest size
_REPORT_SECONDS = 30

Signature = tuple[dict[str, Tensor], dict[str, Tensor]]  # a graph's inputs and outputs


class BuildJob(msgspec.Struct, frozen=True):
    backend: str
    graph: str
    engine: str
    timing_cache: str
    profile: Profile


def open_store(bundle: Bundle, backend: str, precision: str, engine_dir: Path | None) -> Store:
    version = str(import_tensorrt(backend).__version__)
    return Store(
        bundle, precision, backend, version, Cuda().gpu if backend == "tensorrt" else ANY_GPU, engine_dir
    )


def build_engines(
    bundle: str | Path,
    *,
    backend: str | None = None,
    precision: str | None = None,
    engine_dir: str | Path | None = None,
    **limits: int | None,
) -> list[Path]:
    """Build whichever engines are missing or stale, and return those. `limits` are the fields of `Limits`."""
    opened = Bundle.open(bundle)
    backend = backend or next((name for name, module in MODULES.items() if find_spec(module)), "tensorrt")
    if backend not in MODULES:
        raise OptionError(
            f"The backend {backend!r} has no engines. Choose from: {', '.join(MODULES)}.", "backend"
        )
    precision = choose_precision(opened, precision, backend)
    wanted = Limits.of(opened.manifest, **limits)
    store = open_store(opened, backend, precision, None if engine_dir is None else Path(engine_dir))
    require_extra(backend)
    try:
        store.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(store.folder / "lock", timeout=0):
            return [engine for engine in store.graphs() if _build_if_stale(store, engine, wanted)]
    except Timeout as error:
        raise EngineError(f"Another build is writing {store.folder}. Wait for it to end.") from error
    except OSError as error:
        raise EngineError(
            f"Cannot write {store.folder}: {error.strerror}. Name another folder with --engine-dir."
        ) from error


def profile_for(axes: dict[str, int]) -> Profile:
    return {
        axis: (1, min(_OPT_SIZES[axis], largest), largest) if axis in _OPT_SIZES else (largest,) * 3
        for axis, largest in axes.items()
    }


def _build_if_stale(store: Store, engine: Path, limits: Limits) -> bool:
    bundle, (role, graph) = store.bundle, store.graphs()[engine]
    profile = profile_for(limits.axes(bundle.manifest, role))
    try:
        record = store.record(engine)
        if (record.limits, record.profile, record.revision) == (limits, profile, REVISION):
            logger.info("%s is up to date", engine.name)
            return False
    except EngineError:
        pass
    logger.info(
        "Building %s (%d of %d)", engine.name, list(store.graphs()).index(engine) + 1, len(store.graphs())
    )
    bundle.verified(models_of(bundle.manifest, store.precision)[role].weights)
    started, partial = time.monotonic(), engine.with_suffix(".partial")
    try:
        job = BuildJob(
            store.backend,
            str(bundle.verified(graph)),
            str(partial),
            str(store.folder / "timing.cache"),
            profile,
        )
        inputs, outputs = compile_in_child(job)
        record = Record(
            graph=graph.xxh3,
            version=store.version,
            gpu=store.gpu,
            limits=limits,
            profile=profile,
            inputs=inputs,
            outputs=outputs,
            size=partial.stat().st_size,
            xxh3=checksum(partial),
            revision=REVISION,
        )
        partial.replace(engine)
        engine.with_suffix(".json").write_bytes(msgspec.json.encode(record))
    finally:
        partial.unlink(missing_ok=True)
    logger.info("  %.1f MB in %.0f s", record.size / 1e6, time.monotonic() - started)
    return True


def compile_in_child(job: BuildJob) -> Signature:
    command = [
        sys.executable,
        "-P",
        "-m",
        "blockdraft.engines.tensorrt.compile",
        msgspec.json.encode(job).decode(),
    ]
    started = time.monotonic()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            while (streams := _wait(child)) is None:
                logger.info("  still building after %.0f s", time.monotonic() - started)
        finally:
            child.kill()
    if child.returncode:
        last_lines = streams[1].decode(errors="replace").strip().splitlines()[-2:]
        ending = f"crashed ({signal.strsignal(-child.returncode)})" if child.returncode < 0 else "failed"
        raise EngineError(
            f"The {job.backend} builder {ending} on {Path(job.graph).name}: "
            f"{' '.join(last_lines) or 'no message'}. If memory ran out, lower the --max-* flags. "
            "Otherwise try another version, or use --backend cuda."
        )
    return msgspec.json.decode(streams[0].splitlines()[-1], type=Signature)


def _wait(child: subprocess.Popen[bytes]) -> tuple[bytes, bytes] | None:
    try:
        return child.communicate(timeout=_REPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
