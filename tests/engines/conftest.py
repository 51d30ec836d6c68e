import gc

import pytest

from blockdraft.engines.tensorrt.build import build_engines
from tests.backends import simulated, simulated_provider
from tests.doubles.cuda import Machine

SMALL = {"max_batch_size": 2, "max_source_tokens": 128, "max_block_size": 15}


@pytest.fixture
def machine():
    with simulated(Machine()) as machine:
        yield machine
    gc.collect()
    assert not machine.leaks()


@pytest.fixture
def cuda_provider(machine):
    with simulated_provider(machine) as session:
        yield session


@pytest.fixture
def model(tiny):
    return tiny("t5", calm=True, max_length=14)


@pytest.fixture
def built(machine, trained, bundle_copy):
    """This bundle has that model, a step drafter, and engines for both kinds of TensorRT."""
    bundle = bundle_copy(trained("step")[0])
    for backend in ("tensorrt", "tensorrt-rtx"):
        build_engines(bundle, backend=backend, **SMALL)
    return bundle
