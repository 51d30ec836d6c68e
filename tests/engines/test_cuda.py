"""Buffers, the stream and graphs, on the double and on a real GPU. They need only `cuda-bindings`."""

from contextlib import closing, nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.engines.cuda import Cuda, Device
from blockdraft.engines.transfers import Transfers
from blockdraft.errors import EngineError
from tests.backends import simulated, skip_without
from tests.doubles.cuda import Machine


@pytest.fixture(scope="module", params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "real":
        skip_without("double-on-gpu")
    with simulated(Machine()) if request.param == "double" else nullcontext():
        return Cuda()


def read(transfers, array):
    values = np.empty(array.shape, array.dtype)
    transfers.fetch(values, array)
    transfers.finish()
    return values


def test_buffers_are_aligned_and_zero_and_the_stream_is_not_the_default(cuda):
    with closing(Device(cuda)) as device:
        arrays = [device.allocate((size,), np.float16) for size in (1, 3, 1000)]
        assert device.stream not in (0, 1, 2)
        assert [array.address % 256 for array in arrays] == [0, 0, 0]
        assert not read(Transfers(device, 4096), arrays[-1]).any()


@given(rows=st.integers(1, 4), axis=st.integers(1, 3), before=st.integers(1, 9), after=st.integers(1, 9))
def test_rows_keep_their_values_when_an_axis_changes_length(cuda, rows, axis, before, after):
    def shape(count, length):
        return tuple(length if at == axis else size for at, size in enumerate((count, 2, 3, 5)))

    values = np.random.default_rng(0).standard_normal(shape(rows, before)).astype(np.float16)
    with closing(Device(cuda)) as device:
        transfers = Transfers(device, 1 << 14)
        source, target = (
            device.allocate(values.shape, np.float16),
            device.allocate(shape(rows + 1, after), np.float16),
        )
        transfers.send(source, values)
        device.copy(target.rows(1, rows + 1), source, axis)
        expected, common = (
            np.zeros(target.shape, np.float16),
            tuple(map(slice, shape(rows, min(before, after)))),
        )
        expected[1:][common] = values[common]
        np.testing.assert_array_equal(read(transfers, target), expected)


def test_transfers_pad_and_survive_filling_their_buffer(cuda):
    with closing(Device(cuda)) as device:
        transfers, array = Transfers(device, 200), device.allocate((3, 3), np.int64)
        corners = np.empty((20, 3, 2), np.int64)
        for number, corner in enumerate(corners):
            transfers.send(array, np.array([[number], [-number]]))
            transfers.fetch(corner, array)
        transfers.finish()
    assert corners.tolist() == [[[number] * 2, [-number] * 2, [-number] * 2] for number in range(20)]


def test_a_graph_does_nothing_until_replayed_and_then_sees_new_values(cuda):
    with closing(Device(cuda)) as device:
        transfers = Transfers(device, 4096)
        source, target = (device.allocate((4,), np.int64) for _ in range(2))
        transfers.send(source, np.array([7]))
        replay = device.capture(lambda: device.copy(target, source))
        assert not read(transfers, target).any()
        for value in (1, 2):
            transfers.send(source, np.array([value]))
            replay()
            assert read(transfers, target).tolist() == [value] * 4


def test_a_capture_that_fails_leaves_the_stream_usable(cuda):
    with closing(Device(cuda)) as device:
        with pytest.raises(ZeroDivisionError):
            device.capture(lambda: 1 / 0)
        assert read(Transfers(device, 64), device.allocate((2,), np.int64)).tolist() == [0, 0]


def test_freed_pinned_memory_is_never_touched(cuda):
    with closing(Device(cuda)) as device:
        transfers, array = Transfers(device, 64), device.allocate((2,), np.int64)
    with pytest.raises(EngineError, match="closed"):
        transfers.send(array, np.ones(2))


@pytest.mark.gpu
def test_a_real_gpu_reports_exhaustion_and_gets_its_memory_back():
    skip_without("double-on-gpu")
    cuda = Cuda()
    free = cuda.call("cudaMemGetInfo")
    with closing(Device(cuda)) as device:
        device.allocate((1 << 30,), np.uint8)
        assert cuda.call("cudaMemGetInfo") <= free - (1 << 30)
        with pytest.raises(EngineError, match=r"out of memory.*--max-batch-size"):
            device.allocate((1 << 50,), np.uint8)
    assert cuda.call("cudaMemGetInfo") > free - (1 << 26)
