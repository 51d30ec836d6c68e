"""Choosing a backend, and opening a bundle's graphs on it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import CPU_PRECISIONS, Graphs
from blockdraft.engines.base import Engine
from blockdraft.engines.cuda import Cuda, Device
from blockdraft.engines.graph_cache import GraphCache
from blockdraft.engines.limits import Limits, Role, models_of
from blockdraft.engines.names import BACKENDS, CPU_BACKENDS, MODULES
from blockdraft.engines.native.engine import NativeEngine, load_programs, new_pool
from blockdraft.engines.precision import choose_precision
from blockdraft.engines.tensorrt.build import open_store
from blockdraft.engines.tensorrt.executor import load_engines
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.store import Store
from blockdraft.errors import EngineError
from blockdraft.extras import install_command, require_extra

logger = logging.getLogger(__name__)

_CUDA_NEW_TOKENS = 512  # a minimum; the cuda backend has no build step at which to set limits


@dataclass(frozen=True)
class Gpu:
    name: str
    device: Device
    limits: Limits
    graphs: GraphCache


@dataclass(frozen=True)
class Backend:
    name: str
    precision: str
    engines: dict[Role, Sequence[Engine]]  # the encoder and the decoder
    gpu: Gpu | None = None

    def is_fused(self, role: Role = "verifier") -> bool:
        return isinstance(self.engines[role][0], NativeEngine)


def require_backend(name: str) -> None:
    """Refuse a backend that this machine cannot run, whatever the bundle."""
    if name not in BACKENDS:
        raise EngineError(f"The backend {name!r} does not exist. Choose from: {', '.join(BACKENDS)}.")
    if name in MODULES:
        import_tensorrt(name)
    elif name != "auto":
        require_extra("gpu" if name == "cuda" else "cpu")
    if name == "cuda" and not _has_cuda_provider():
        raise EngineError(
            "This onnxruntime has no CUDA provider. Run: pip uninstall -y onnxruntime && "
            + install_command("gpu")
        )
    if name not in ("auto", *CPU_BACKENDS):
        Cuda()


def open_backend(
    bundle: Bundle, name: str, precision: str | None, threads: int, engine_dir: Path | None
) -> Backend:
    require_backend(name)
    if name != "auto":
        return _open(bundle, name, choose_precision(bundle, precision, name), threads, engine_dir)
    for candidate in _gpu_candidates(bundle, engine_dir):
        try:
            backend = open_backend(bundle, candidate, precision, threads, engine_dir)
            break
        except EngineError as error:
            logger.warning("Not using %s: %s", candidate, str(error))
    else:
        backend = open_backend(bundle, "cpu", precision, threads, engine_dir)
    where = f" on {backend.gpu.name}" if backend.gpu else ""
    logger.info("Using the %s backend in %s%s", backend.name, backend.precision, where)
    return backend


def default_backend(bundle: Bundle, name: str, engine_dir: str | None) -> str:
    """The backend that `auto` would try first and this machine can run, whether or not engines are stale."""
    for candidate in (
        _gpu_candidates(bundle, Path(engine_dir) if engine_dir else None) if name == "auto" else ()
    ):
        with suppress(EngineError):
            require_backend(candidate)
            return candidate
    return "cpu" if name == "auto" else name


def _gpu_candidates(bundle: Bundle, engine_dir: Path | None) -> list[str]:
    built = [name for name in MODULES if (Store.root(bundle, engine_dir) / name).is_dir()]
    return built + ["cuda"] * _has_cuda_provider()


def open_on_cpu(
    bundle: Bundle, models: dict[Role, Graphs], threads: int, *, fused: bool = True
) -> dict[Role, Sequence[Engine]]:
    """On the fused engine if it is built and the bundle has programs for it, or else on ONNX Runtime."""
    pool, engines = None, dict[Role, Sequence[Engine]]()
    for role, graphs in models.items():
        if fused and graphs.programs and (pool := pool or new_pool(threads)):
            engines[role] = load_programs(bundle, graphs, pool)
            continue
        from blockdraft.engines.onnx_runtime import OnnxRuntimeEngine  # an optional dependency

        fused = fused and not graphs.programs
        bundle.verified(graphs.weights)
        files = graphs.encoder, graphs.decoder
        engines[role] = [OnnxRuntimeEngine(bundle.verified(file), threads) for file in files]
    return engines


def _open(bundle: Bundle, name: str, precision: str, threads: int, engine_dir: Path | None) -> Backend:
    manifest, models = bundle.manifest, models_of(bundle.manifest, precision)

    def paired(engines: Sequence[Engine]) -> dict[Role, Sequence[Engine]]:
        return {role: engines[2 * index : 2 * index + 2] for index, role in enumerate(models)}

    def on_gpu(limits: Limits, load: Callable[[Device], Sequence[Engine]]) -> Backend:
        device = Device(cuda := Cuda())
        try:
            engines = paired(load(device))
            return Backend(name, precision, engines, Gpu(cuda.gpu, device, limits, GraphCache(device)))
        except BaseException:
            device.close()
            raise

    if name in CPU_BACKENDS:
        if name == "cpu" and precision in CPU_PRECISIONS and not models["verifier"].programs:
            logger.info(
                "Decoding on ONNX Runtime. For the faster fused engine, run: %s", bundle.upgrade_command
            )
        return Backend(name, precision, open_on_cpu(bundle, models, threads, fused=name == "cpu"))
    if name == "cuda":
        from blockdraft.engines.onnx_runtime_cuda import load_sessions

        limits = Limits.of(manifest, max_new_tokens=max(Limits.of(manifest).max_new_tokens, _CUDA_NEW_TOKENS))
        return on_gpu(limits, partial(load_sessions, bundle, models.values()))
    store = open_store(bundle, name, precision, engine_dir)
    records = store.records()
    return on_gpu(next(iter(records.values())).limits, partial(load_engines, store, records))


def _has_cuda_provider() -> bool:
    if find_spec("onnxruntime") is None:
        return False
    import onnxruntime

    from blockdraft.engines.onnx_runtime_cuda import CUDA_PROVIDER

    return CUDA_PROVIDER in onnxruntime.get_available_providers()
