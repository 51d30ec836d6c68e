"""From a backend's engines to a verifier and a drafter."""

from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.backends import Backend
from blockdraft.engines.limits import Role
from blockdraft.runtime.drafting.base import Drafter
from blockdraft.runtime.drafting.networks import model_drafter
from blockdraft.runtime.model.cached_model import CachedModel
from blockdraft.runtime.model.device import DeviceModel
from blockdraft.runtime.model.host import HostModel
from blockdraft.runtime.model.verifier import Verifier


def load_models(manifest: Manifest, backend: Backend) -> tuple[Verifier, Drafter | None]:
    gpu = backend.gpu

    def model(role: Role) -> CachedModel:
        encoder, decoder = backend.engines[role]
        if gpu is None:
            return HostModel(encoder, decoder)
        return DeviceModel(encoder, decoder, gpu.device, gpu.limits.axes(manifest, role))

    verifier = Verifier(model("verifier"), manifest.model.target_vocabulary)
    if manifest.drafter is None:
        return verifier, None
    return verifier, model_drafter(
        model("drafter"), manifest.drafter, gpu.limits.max_block_size + 1 if gpu else None
    )
