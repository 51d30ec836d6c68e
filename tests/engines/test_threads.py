import os

import pytest

from blockdraft import Generator
from blockdraft.engines.threads import available_threads

V1 = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000"}, 2),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 64),
        ({TOPOLOGY.format(cpu): f"{cpu % 32},{cpu % 32 + 32}" for cpu in range(64)}, 32),
    ],
)
def test_the_budget_comes_from_the_container_limit(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert available_threads(tmp_path) == expected


def test_every_graph_gets_the_budget_and_stops_spinning_after_its_run(tiny, monkeypatch):
    bundle = tiny("t5").bundle
    monkeypatch.setattr("blockdraft.engines.budget.available_threads", lambda: 3)
    with Generator.load(bundle, backend="onnxruntime") as generator:
        for engine in (generator.runtime.loop.verifier.encoder, generator.runtime.loop.verifier.decoder):
            options = engine._session.get_session_options()
            assert options.intra_op_num_threads == 3
            assert options.get_session_config_entry("session.force_spinning_stop") == "1"
