"""Buffers, the stream and graphs, on the double and on a real GPU. They need only `cuda-bindings`."""

from contextlib import closing, nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.bundle.contract import Tensor
from blockdraft.engines.gpu.cuda import Cuda, Device
from blockdraft.engines.gpu.transfers import PackedBuffer, write_padded
from blockdraft.errors import EngineError
from tests.backends import simulated, skip_without
from tests.doubles.cuda import Machine


@pytest.fixture(scope="module", params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "real":
        skip_without("double-on-gpu")
    with simulated(Machine()) if request.param == "double" else nullcontext():
        return Cuda()


def read(device, array):
    device.download(pinned := device.allocate_pinned(array.nbytes), array)
    device.synchronise()
    return pinned.view(array.dtype).reshape(array.shape).copy()


def send(device, array, values):
    write_padded(
        pinned := device.allocate_pinned(array.nbytes).view(array.dtype).reshape(array.shape), values
    )
    device.upload(array, pinned)


def test_buffers_are_aligned_and_zero_and_the_stream_is_not_the_default(cuda):
    with closing(Device(cuda)) as device:
        arrays = [device.allocate((size,), np.float16) for size in (1, 3, 1000)]
        assert device.stream not in (0, 1, 2)
        assert [array.address % 256 for array in arrays] == [0, 0, 0]
        assert not read(device, arrays[-1]).any()


@given(rows=st.integers(1, 4), axis=st.integers(1, 3), before=st.integers(1, 9), after=st.integers(1, 9))
def test_rows_keep_their_values_when_an_axis_changes_length(cuda, rows, axis, before, after):
    def shape(count, length):
        return tuple(length if at == axis else size for at, size in enumerate((count, 2, 3, 5)))

    values = np.random.default_rng(0).standard_normal(shape(rows, before)).astype(np.float16)
    with closing(Device(cuda)) as device:
        source, target = (
            device.allocate(values.shape, np.float16),
            device.allocate(shape(rows + 1, after), np.float16),
        )
        send(device, source, values)
        device.copy(target.rows(1, rows + 1), source, axis)
        expected, common = (
            np.zeros(target.shape, np.float16),
            tuple(map(slice, shape(rows, min(before, after)))),
        )
        expected[1:][common] = values[common]
        np.testing.assert_array_equal(read(device, target), expected)


def test_a_graph_does_nothing_until_replayed_and_then_moves_new_values_both_ways(cuda):
    tensors = {"ids": Tensor(("batch", 3), "int64"), "mask": Tensor(("batch",), "bool")}
    with closing(Device(cuda)) as device:
        packed = PackedBuffer(device, tensors, {"batch": 8}, slots=2).laid_out({"batch": 3})
        assert [array.address % 256 for array in packed.on_device.values()] == [0, 0]
        packed.pinned[0] = 1

        def round_trip():
            device.upload(packed.device, packed.pinned[0])
            device.download(packed.pinned[1], packed.device)

        graph = device.capture(round_trip)
        device.on_close(graph.destroy)
        assert not read(device, packed.device).any()
        for value in (1, 2):
            write_padded(packed.on_host["ids"][0], np.array([[0, value], [0, -value]]))
            graph.launch()
            device.synchronise()
            assert packed.on_host["ids"][1].tolist() == [[0, value, value], *[[0, -value, -value]] * 2]


def test_a_capture_that_fails_leaves_the_stream_usable(cuda):
    with closing(Device(cuda)) as device:
        with pytest.raises(ZeroDivisionError):
            device.capture(lambda: 1 / 0)
        assert read(device, device.allocate((2,), np.int64)).tolist() == [0, 0]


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
