"""The GPU's counts and its report, on a tiny model and the doubles."""

import json
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from benchmarks import gpu_counts, gpu_report
from blockdraft.export import export_bundle
from tests.engines.test_probes import damage
from tests.tiny import CORPUS


@pytest.fixture
def arguments(model, trained, tmp_path):
    export_bundle(model.checkpoint, tmp_path / "bundle", precision="fp32,fp16", drafter=trained("step")[0])
    (tmp_path / "lines.txt").write_text("\n".join(CORPUS * 40))
    return [str(tmp_path / "bundle"), str(tmp_path / "lines.txt")]


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx has no wheel for this platform")
@pytest.mark.large
def test_the_counts(arguments, monkeypatch):
    monkeypatch.setattr("tests.doubles.tensorrt.THREADS", 1)  # put back afterwards
    counts = json.loads(
        CliRunner().invoke(gpu_counts.main, [*arguments, "--json"], catch_exceptions=False).stdout
    )
    assert next(iter(counts)) == "captured_share"
    assert min(counts["captured_share"], counts["cuda_captured_share"]) > 0.95
    assert counts["whole_cache_layout_layers"] == 0
    assert counts["draft_synchronisations"] == 1
    assert counts["layers"] > 20
    assert counts["weight_bytes_per_pass"] > 0


@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_the_report_has_every_section(arguments, cuda_provider, backend):
    printed = CliRunner().invoke(gpu_report.main, [*arguments, "--limit=4", "--backend", backend]).stdout
    assert printed.count(": matches") == 4, printed
    assert "FAILED" not in printed, printed
    for part in ("onnxruntime", "Simulated 1", "probes are right", "runs replayed", "Drafted: median"):
        assert part in printed


def test_the_report_shows_where_an_engine_is_wrong(arguments, machine, monkeypatch):
    damage(monkeypatch, "best_scores", lambda values: values + 3)
    printed = CliRunner().invoke(gpu_report.main, arguments).stdout
    for part in ("wrong answers", "hidden_states: matches", "best_scores: DIFFERS, mean error 3"):
        assert part in printed
