"""Building a bundle's engines. Each is compiled in a child process, because the builder can crash."""

import logging
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from blockdraft.bundle.contract import Tensor
from blockdraft.bundle.folder import Bundle, checksum
from blockdraft.engines.gpu.cuda import Cuda
from blockdraft.engines.gpu.limits import Limits, models_of
from blockdraft.engines.names import GRAPH_FORMS, MODULES
from blockdraft.engines.precision import choose_precision
from blockdraft.engines.tensorrt.library import as_numbers, import_tensorrt, installed_tensorrt
from blockdraft.engines.tensorrt.log import build_errors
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
# From this version on, fused attention can sum in FP32. Asking an older one, or RTX, would undo the fusion.
_FP32_ATTENTION = (11, 3)

Signature = tuple[dict[str, Tensor], dict[str, Tensor]]  # a graph's inputs and outputs


class BuildJob(msgspec.Struct, frozen=True):
    backend: str
    graph: str
    engine: str
    timing_cache: str
    profile: Profile
    log: str
    form: str = "full"
    fp32_attention: bool = False
    device_index: int = 0
    logs_layers: bool = False  # The log then describes every layer of the engine.


def open_store(
    bundle: Bundle, backend: str, precision: str, engine_dir: Path | None, device_index: int
) -> Store:
    version = str(import_tensorrt(backend).__version__)
    gpu = Cuda(backend, device_index).gpu if backend == "tensorrt" else ANY_GPU
    return Store(bundle, precision, backend, version, gpu, engine_dir, device_index)


def build_engines(
    bundle: str | Path,
    *,
    backend: str | None = None,
    precision: str | None = None,
    engine_dir: str | Path | None = None,
    device_index: int = 0,
    graphs: str | None = None,
    **limits: int | None,
) -> list[Path]:
    """Build whichever engines are missing or stale, and return those. `limits` are the fields of `Limits`.

    `graphs` is the first form to try. If it is given, engines in another form are stale.
    """
    opened = Bundle.open(bundle)
    backend = backend or installed_tensorrt() or "tensorrt"
    if graphs not in (None, *GRAPH_FORMS):
        raise OptionError.unknown("graphs", graphs, GRAPH_FORMS)
    if backend not in MODULES:
        raise OptionError(
            f"The backend {backend!r} has no engines. Choose from: {', '.join(MODULES)}.", "backend"
        )
    precision = choose_precision(opened, precision, backend)
    wanted = Limits.of(opened.manifest, **limits)
    store = open_store(
        opened, backend, precision, None if engine_dir is None else Path(engine_dir), device_index
    )
    from filelock import FileLock, Timeout

    require_extra(backend)
    try:
        store.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(store.folder / "lock", timeout=0):
            return [engine for engine in store.graphs() if _build_if_stale(store, engine, wanted, graphs)]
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


def _build_if_stale(store: Store, engine: Path, limits: Limits, first_form: str | None) -> bool:
    bundle, (role, graph), forms = store.bundle, store.graphs()[engine], store.forms(engine)
    forms = forms[list(GRAPH_FORMS).index(first_form or "full") :] or forms[-1:]
    profile = profile_for(limits.axes(bundle.manifest, role))
    if bundle.manifest.speech:  # Every window has the same length.
        profile["source"] = (limits.max_source_tokens,) * 3
    with suppress(EngineError):
        record = store.record(engine)
        has_form = first_form is None or record.form == forms[0]
        if has_form and (record.limits, record.profile, record.revision) == (limits, profile, REVISION):
            logger.info("%s is up to date", engine.name)
            _warn_of_form(engine, record.form)
            return False
    logger.info(
        "Building %s (%d of %d)", engine.name, list(store.graphs()).index(engine) + 1, len(store.graphs())
    )
    bundle.verified(models_of(bundle.manifest, store.precision)[role].weights)
    started, partial, log = time.monotonic(), engine.with_suffix(".partial"), engine.with_suffix(".log")
    log.unlink(missing_ok=True)
    job = BuildJob(
        backend=store.backend,
        graph=str(bundle.verified(graph)),
        engine=str(partial),
        timing_cache=str(store.folder / "timing.cache"),
        profile=profile,
        log=str(log),
        fp32_attention=store.backend == "tensorrt" and as_numbers(store.version) >= _FP32_ATTENTION,
        device_index=store.device_index,
    )
    try:
        form, (inputs, outputs) = _compile_first_of(job, forms)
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
            form=form,
        )
        partial.replace(engine)
        engine.with_suffix(".json").write_bytes(msgspec.json.encode(record))
    finally:
        partial.unlink(missing_ok=True)
    logger.info("  %.1f MB in %.0f s", record.size / 1e6, time.monotonic() - started)
    _warn_of_form(engine, form)
    return True


def _warn_of_form(engine: Path, form: str) -> None:
    if form != "full":
        logger.warning("%s has the %s graph: %s.", engine.name, form, GRAPH_FORMS[form])


def _compile_first_of(job: BuildJob, forms: list[str]) -> tuple[str, Signature]:
    for form, plainer in pairwise(forms):
        try:
            return form, compile_in_child(replace(job, form=form))
        except EngineError as error:
            logger.warning("%s Trying the %s graph.", error, plainer)
    try:
        return forms[-1], compile_in_child(replace(job, form=forms[-1]))
    except EngineError as error:
        raise EngineError(
            f"{error} If memory ran out, lower the --max-* flags. Otherwise try another version or backend, "
            "and report this with that log and the output of `blockdraft report`."
        ) from error


def compile_in_child(job: BuildJob) -> Signature:
    """Everything that the child says is appended to the job's log."""
    arguments = ["-P", "-m", "blockdraft.engines.tensorrt.compile", msgspec.json.encode(job).decode()]
    started = time.monotonic()
    with Path(job.log).open("a+b", buffering=0) as log:
        log.write(f"=== The {job.form} graph: {arguments[-1]}\n".encode())
        start = log.tell()
        with subprocess.Popen(
            [sys.executable, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as child:
            try:
                while (printed := _wait(child)) is None:
                    logger.info("  still building after %.0f s", time.monotonic() - started)
            finally:
                child.kill()
        if child.returncode:
            log.seek(start)
            ending = f"crashed ({signal.strsignal(-child.returncode)})" if child.returncode < 0 else "failed"
            raise EngineError(
                f"The {job.backend} builder {ending} on {Path(job.graph).name}: "
                f"{build_errors(log.read().decode(errors='replace'))}. The whole log is {job.log}."
            )
    return msgspec.json.decode(printed.splitlines()[-1], type=Signature)


def _wait(child: subprocess.Popen[bytes]) -> bytes | None:
    try:
        return child.communicate(timeout=_REPORT_SECONDS)[0]
    except subprocess.TimeoutExpired:
        return None
