"""The GPU's counts, on a tiny model and the doubles."""

import json
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from benchmarks import gpu_counts
from blockdraft.export import export_bundle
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
