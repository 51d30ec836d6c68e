"""`blockdraft report`, on a tiny model and the doubles."""

import pytest

from blockdraft.engines.native.program import instruction_set
from blockdraft.export import export_bundle
from tests.engines.test_probes import damage
from tests.tiny import CORPUS


@pytest.fixture
def bundle(model, trained, tmp_path):
    drafter = trained("step")[0]
    return export_bundle(model.checkpoint, tmp_path / "bundle", precision="fp32,fp16", drafter=drafter).folder


@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_it_has_every_section_and_none_of_the_text(cli, bundle, cuda_provider, tmp_path, backend):
    (tmp_path / "lines.txt").write_text("\n".join(CORPUS * 40))
    printed = cli("report", bundle, "-i", tmp_path / "lines.txt", "--limit=4", "--backend", backend).stdout
    assert printed.count(": matches") == 4, printed
    assert "FAILED" not in printed, printed
    for part in ("onnxruntime", "Simulated 1", "probes are right", "runs replayed", "with 4 of 4 equal"):
        assert part in printed
    assert ("decoder-fp16.engine: the full graph" in printed) == (backend == "tensorrt")
    assert CORPUS[0][:20] not in printed


def test_it_shows_where_an_engine_is_wrong(cli, bundle, machine, monkeypatch):
    damage(monkeypatch, "best_scores", lambda values: values + 3)
    printed = cli("report", bundle).stdout
    for part in ("wrong answers", "hidden_states: matches", "best_scores: DIFFERS, mean error 3"):
        assert part in printed


def test_it_describes_the_cpu_with_or_without_a_bundle(cli, model):
    assert f"The fused CPU engine uses {instruction_set()}" in cli("report").stdout
    assert "with 3 of 3 equal" in cli("report", model.bundle, "--backend=cpu").stdout
