"""From a backend's engines to a verifier and a drafter, once their graphs are known to keep the contract."""

from collections.abc import Iterable
from typing import Any, cast

from blockdraft.bundle import contract, formats
from blockdraft.bundle.folder import Bundle
from blockdraft.engines.backends import Backend
from blockdraft.engines.base import DeviceEngine, HostEngine
from blockdraft.engines.limits import Role
from blockdraft.engines.native.engine import NativeEngine
from blockdraft.errors import BundleError
from blockdraft.runtime.drafting.costs import GPU, ONNX_RUNTIME, Roofline, fused_roofline
from blockdraft.runtime.drafting.networks import BlockDrafter, ChainedStepDrafter, ModelDrafter, StepDrafter
from blockdraft.runtime.drafting.reranker import Reranker
from blockdraft.runtime.model.cached_model import CachedModel
from blockdraft.runtime.model.device import DeviceModel
from blockdraft.runtime.model.format_1 import Format1Verifier
from blockdraft.runtime.model.host import HostModel
from blockdraft.runtime.model.native import NativeModel
from blockdraft.runtime.model.probes import check_probes
from blockdraft.runtime.model.verifier import Verifier


def load_verifier(bundle: Bundle, backend: Backend) -> Verifier:
    kind = Verifier if formats.has_full_verifier(bundle.manifest) else Format1Verifier
    signatures = formats.verifier_signatures(bundle.manifest, backend.precision)
    verifier = kind(_model(bundle, backend, "verifier", signatures), bundle, backend.precision)
    if backend.gpu:
        check_probes(verifier, bundle, backend)
    return verifier


def load_drafter(bundle: Bundle, backend: Backend) -> ModelDrafter:
    spec, gpu = bundle.manifest.drafter, backend.gpu
    assert spec is not None
    outputs, layers = backend.engines["drafter"][0].outputs, 1
    while contract.cross_cache(layers)[0] in outputs:
        layers += 1
    model = _model(bundle, backend, "drafter", contract.drafter_signatures(spec.kind, layers))
    max_catch_up = gpu.limits.max_block_size + 1 if gpu else None
    if spec.kind in ("block", "fairseq"):
        reranker = Reranker(bundle.verified(spec.reranker)) if spec.reranker else None
        return BlockDrafter(model, spec, max_catch_up, reranker)
    return (ChainedStepDrafter if gpu else StepDrafter)(model, spec, max_catch_up)


def default_roofline(backend: Backend) -> Roofline:
    if isinstance(decoder := backend.engines["verifier"][1], NativeEngine):
        return fused_roofline(
            decoder.instruction_set, decoder.program.weight_bytes / decoder.program.weight_count
        )
    return GPU if backend.gpu else ONNX_RUNTIME.get(backend.precision, ONNX_RUNTIME["fp32"])


def _model(
    bundle: Bundle, backend: Backend, role: Role, signatures: Iterable[contract.Signature]
) -> CachedModel[Any]:
    encoder, decoder = engines = backend.engines[role]
    for part, engine, signature in zip(("encoder", "decoder"), engines, signatures, strict=True):
        if mismatch := signature.mismatch(engine.inputs, engine.outputs):
            raise BundleError(
                f"{bundle.folder} does not keep to bundle format {bundle.manifest.format_version}: "
                f"the {role}'s {part} {mismatch}. Export it again."
            )
    if isinstance(encoder, NativeEngine) and isinstance(decoder, NativeEngine):
        return NativeModel(encoder, decoder)
    if (gpu := backend.gpu) is None:
        return HostModel(cast(HostEngine, encoder), cast(HostEngine, decoder))
    axes = gpu.limits.axes(bundle.manifest, role)
    return DeviceModel(cast(DeviceEngine, encoder), cast(DeviceEngine, decoder), gpu, axes)
