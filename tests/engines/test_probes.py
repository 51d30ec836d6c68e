"""A GPU backend that computes wrongly is caught at load."""

import json

import numpy as np
import pytest

from blockdraft import Generator
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.errors import EngineError
from tests.doubles import tensorrt
from tests.drafters import full_ids
from tests.tiny import CORPUS


def damage(monkeypatch, name, change, *, only_replays=False):
    """Change a tensor after each run of the verifier's decoder."""
    prepare = tensorrt._Run.prepare

    def damaged(run, replayed):
        def work():
            run()
            if "best_scores" in run._graph.outputs and (replayed or not only_replays):
                tensor = run._graph.outputs[name]
                size = np.prod(tensor.sized(run._axes)) * np.dtype(tensor.dtype).itemsize
                values = run._machine.view(run._addresses[name], size).view(tensor.dtype)
                values[:] = change(values)

        prepare(run, replayed)
        return work

    monkeypatch.setattr(tensorrt._Run, "prepare", damaged)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("best_scores", lambda values: values * np.nan, "off by nan"),
        ("named_logits", lambda values: values + 0.5, "off by 0.5"),
        ("best_ids", np.zeros_like, "of the tokens are right"),
        ("self_value.0.updated", np.zeros_like, "off by"),
    ],
)
def test_wrong_answers_are_refused(built, monkeypatch, name, change, cause):
    damage(monkeypatch, name, change)
    with pytest.raises(EngineError, match=f"wrong answers in fp32 on Simulated.*{cause}.*another --backend"):
        Generator.load(built, backend="tensorrt")


def test_graphs_that_replay_wrongly_are_given_up(built, model, monkeypatch, caplog):
    damage(monkeypatch, "best_ids", np.zeros_like, only_replays=True)
    with Generator.load(built, backend="tensorrt") as generator:
        assert list(map(full_ids, generator.generate(CORPUS))) == [model.greedy(text) for text in CORPUS]
    assert "without CUDA graphs" in caplog.text


def test_the_smallest_engines_are_checked_too(machine, model, bundle_copy, monkeypatch):
    bundle = bundle_copy(model.bundle)
    build_engines(bundle, backend="tensorrt", max_batch_size=1, max_source_tokens=2, max_new_tokens=1)
    Generator.load(bundle, backend="tensorrt").close()
    damage(monkeypatch, "log_sum_exp", np.zeros_like)
    with pytest.raises(EngineError, match="wrong answers"):
        Generator.load(bundle, backend="tensorrt")


def test_a_bundle_without_probes_says_how_to_get_them(built, caplog):
    manifest = json.loads((built / "manifest.json").read_text())
    del manifest["probes"]
    (built / "manifest.json").write_text(json.dumps(manifest))
    Generator.load(built, backend="tensorrt").close()
    assert f"blockdraft upgrade {built}" in caplog.text
