"""Choosing a backend, and opening a bundle's graphs on it."""

import logging
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from blockdraft.bundle import contract, formats
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import CPU_PRECISIONS, FUSED, ONNX_RUNTIME, Costs, Graphs, Setup
from blockdraft.engines.base import Engine, Graph
from blockdraft.engines.budget import ThreadBudget
from blockdraft.engines.costs import costs_on, onnx_runtime_roofline, warn_of_other_setup
from blockdraft.engines.gpu.cuda import Cuda, Device
from blockdraft.engines.gpu.driver import installation_advice
from blockdraft.engines.gpu.engine import Gpu, GpuEngine
from blockdraft.engines.gpu.graph import DeviceGraph
from blockdraft.engines.gpu.graph_cache import GraphCache
from blockdraft.engines.gpu.limits import Limits, Role, models_of
from blockdraft.engines.gpu.probes import check_probes
from blockdraft.engines.names import BACKENDS, CPU_BACKENDS, MODULES
from blockdraft.engines.native.engine import NativeEngine
from blockdraft.engines.native.program import load_programs, why_unavailable
from blockdraft.engines.precision import choose_precision
from blockdraft.engines.processor import cpu_name
from blockdraft.engines.tensorrt.build import open_store
from blockdraft.engines.tensorrt.executor import load_engines
from blockdraft.engines.tensorrt.library import import_tensorrt
from blockdraft.engines.tensorrt.store import Store
from blockdraft.engines.weights import WeightFile
from blockdraft.errors import BundleError, EngineError
from blockdraft.extras import install_command, require_extra

logger = logging.getLogger(__name__)

_CUDA_NEW_TOKENS = 512  # This is a minimum, since the cuda backend has no build step at which to set limits.


@dataclass(frozen=True)
class Backend:
    """A bundle's verifier and drafter, each on an engine."""

    bundle: Bundle
    name: str
    setup: Setup
    engines: dict[Role, Engine]
    gpu: Gpu | None = None

    def costs(self) -> tuple[Costs, Costs | None]:
        """Return the costs to plan drafts by, and those for relaxed verification if they differ."""
        manifest, setup = self.bundle.manifest, self.setup
        warn_of_other_setup(manifest, setup)
        own = costs_on(manifest, setup, self.engines["verifier"].capabilities.roofline)
        if setup.backend != FUSED or setup in dict(manifest.calibration.costs):
            return own, None
        # A relaxed output depends on its drafts, so until calibration both CPU engines plan those alike.
        reference = replace(setup, backend=ONNX_RUNTIME)
        return own, costs_on(manifest, reference, onnx_runtime_roofline(setup.precision))

    def check(self) -> None:
        """Refuse a GPU that gives wrong answers. Call this on the thread that will decode."""
        if self.gpu:
            check_probes(self.engines["verifier"], self.bundle, self.gpu, self.name, self.setup.precision)

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()
        if self.gpu:
            self.gpu.device.close()


def require_backend(name: str, device_index: int = 0) -> None:
    """Refuse a backend that this machine cannot run, whatever the bundle."""
    if name not in BACKENDS:
        raise EngineError(f"The backend {name!r} does not exist. Choose from: {', '.join(BACKENDS)}.")
    if name in MODULES:
        import_tensorrt(name)
    elif name == "cpu" and find_spec("onnxruntime") is None:
        if reason := why_unavailable():
            raise EngineError(f"{reason} To decode on ONNX Runtime instead, run: {install_command('cpu')}")
    elif name == "cuda" and find_spec("onnxruntime") is None:
        raise EngineError(f"The cuda backend needs onnxruntime-gpu. {installation_advice(name)}")
    elif name != "auto":
        require_extra("cpu")
    if name == "cuda" and not _has_cuda_provider():
        raise EngineError(
            "This onnxruntime has no CUDA provider, so remove it with `pip uninstall -y onnxruntime`. "
            + installation_advice(name)
        )
    if name not in ("auto", *CPU_BACKENDS):
        Cuda(name, device_index)


def open_backend(
    bundle: Bundle,
    name: str,
    precision: str | None,
    budget: ThreadBudget,
    engine_dir: Path | None,
    device_index: int = 0,
) -> Backend:
    require_backend(name, device_index)
    if name != "auto":
        precision = choose_precision(bundle, precision, name)
        if name in CPU_BACKENDS:
            return _cpu_backend(bundle, name, precision, budget)
        with ThreadPoolExecutor(1) as loader:  # The caller's thread keeps its own current device.
            return loader.submit(_gpu_backend, bundle, name, precision, engine_dir, device_index).result()
    for candidate in _gpu_candidates(bundle, engine_dir):
        try:
            backend = open_backend(bundle, candidate, precision, budget, engine_dir, device_index)
            break
        except EngineError as error:
            logger.warning("Not using %s: %s", candidate, str(error))
    else:
        backend = open_backend(bundle, "cpu", precision, budget, engine_dir)
    where = f" on {backend.setup.processor}" if backend.gpu else ""
    logger.info("Using the %s backend in %s%s", backend.name, backend.setup.precision, where)
    return backend


def default_backend(bundle: Bundle, name: str, engine_dir: str | None) -> str:
    """Return the backend that `auto` would try first and can run here, even if its engines are stale."""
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
    bundle: Bundle, models: dict[Role, Graphs], precision: str, budget: ThreadBudget, *, fused: bool = True
) -> dict[Role, Engine]:
    """Use the fused engine if it is built and the bundle has programs for it, or else ONNX Runtime."""
    has_programs = any(graphs.programs for graphs in models.values())
    pool, engines = budget.pool if fused and has_programs else None, dict[Role, Engine]()
    for role, graphs in models.items():
        if pool and graphs.programs:
            encoder, decoder = load_programs(bundle, graphs, pool)
            _require_contract(bundle, role, precision, encoder, decoder)
            engines[role] = NativeEngine(encoder, decoder, bundle.manifest)
        else:
            engines[role] = _on_onnx_runtime(bundle, role, graphs, precision, budget.threads)
    return engines


def _on_onnx_runtime(bundle: Bundle, role: Role, graphs: Graphs, precision: str, threads: int) -> Engine:
    if find_spec("onnxruntime") is None:
        raise EngineError(
            f"The {role} of {bundle.folder} has no {precision} program for the fused CPU engine, so it needs "
            f"ONNX Runtime. Run: {install_command('cpu')}"
        )
    from blockdraft.engines.onnx_runtime.engine import OnnxRuntimeEngine
    from blockdraft.engines.onnx_runtime.session import CpuSession

    weights = WeightFile(bundle, graphs.weights)
    content = {graphs.weights.name: weights.snapshot(0, graphs.weights.size)}
    weights.require_unchanged()
    encoder = CpuSession(bundle.verified(graphs.encoder), threads, content)
    weights.page_out()
    decoder = CpuSession(bundle.verified(graphs.decoder), threads, content)
    weights.page_out()
    _require_contract(bundle, role, precision, encoder, decoder)
    return OnnxRuntimeEngine(encoder, decoder, bundle.manifest, precision)


def _cpu_backend(bundle: Bundle, name: str, precision: str, budget: ThreadBudget) -> Backend:
    models = models_of(bundle.manifest, precision)
    engines = open_on_cpu(bundle, models, precision, budget, fused=name == "cpu")
    if name == "cpu" and precision in CPU_PRECISIONS and not models["verifier"].programs:
        logger.info("Decoding on ONNX Runtime. For the faster fused engine, run: %s", bundle.upgrade_command)
    kind = FUSED if isinstance(engines["verifier"], NativeEngine) else ONNX_RUNTIME
    return Backend(
        bundle, name, Setup(cpu_name(), budget.threads, kind, precision, _drafter_id(models)), engines
    )


def _gpu_backend(
    bundle: Bundle, name: str, precision: str, engine_dir: Path | None, device_index: int
) -> Backend:
    manifest, models, plainer_build = bundle.manifest, models_of(bundle.manifest, precision), None
    load: Callable[[Device], Sequence[DeviceGraph]]
    if name == "cuda":
        from blockdraft.engines.onnx_runtime.cuda import load_sessions

        limits = Limits.of(manifest, max_new_tokens=max(Limits.of(manifest).max_new_tokens, _CUDA_NEW_TOKENS))
        load = partial(load_sessions, bundle, models.values())
    else:
        store = open_store(bundle, name, precision, engine_dir, device_index)
        records = store.records()
        plainer_build = store.plainer_build(records)
        limits, load = next(iter(records.values())).limits, partial(load_engines, store, records)
    device = Device(Cuda(name, device_index))
    try:
        graphs: Sequence[DeviceGraph] = load(device)
        engines: dict[Role, Engine] = {}
        gpu = Gpu(device, limits, GraphCache(device), plainer_build)
        for role, encoder, decoder in zip(models, graphs[::2], graphs[1::2], strict=True):
            _require_contract(bundle, role, precision, encoder, decoder)
            engines[role] = GpuEngine(encoder, decoder, manifest, gpu, role)
    except BaseException:
        device.close()
        raise
    return Backend(bundle, name, Setup(device.name, 1, name, precision, _drafter_id(models)), engines, gpu)


def _drafter_id(models: dict[Role, Graphs]) -> str:
    return models["drafter"].decoder.xxh3 if "drafter" in models else ""


def _require_contract(bundle: Bundle, role: Role, precision: str, encoder: Graph, decoder: Graph) -> None:
    manifest = bundle.manifest
    if role == "drafter" and manifest.drafter:
        layers = next(layer for layer in count(1) if contract.cross_cache(layer)[0] not in encoder.outputs)
        signatures = contract.drafter_signatures(manifest.drafter.kind, layers)
    else:
        signatures = formats.verifier_signatures(manifest, precision)
    for part, graph, signature in zip(("encoder", "decoder"), (encoder, decoder), signatures, strict=True):
        if mismatch := signature.mismatch(graph.inputs, graph.outputs):
            raise BundleError(
                f"{bundle.folder} does not keep to bundle format {manifest.format_version}: "
                f"the {role}'s {part} {mismatch}. Export it again."
            )


def _has_cuda_provider() -> bool:
    if (spec := find_spec("onnxruntime")) is None:
        return False
    # Importing it takes 14 MB, so the usual CPU build is recognised by its files.
    libraries = Path(spec.origin or "").parent / "capi"
    if (
        "onnxruntime" not in sys.modules
        and libraries.is_dir()
        and not any(libraries.glob("*providers_cuda*"))
    ):
        return False
    import onnxruntime

    from blockdraft.engines.onnx_runtime.cuda import CUDA_PROVIDER

    return CUDA_PROVIDER in onnxruntime.get_available_providers()
