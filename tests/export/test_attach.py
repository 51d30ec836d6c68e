"""Giving a bundle a drafter, and keeping it."""

import json
import shutil

import pytest

from blockdraft.bundle.folder import Bundle
from tests.tiny import save_checkpoint


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", calm=True, max_length=14)


def test_another_vocabulary_is_refused_by_name(cli, model, tiny, bundle_copy, tmp_path):
    bundle, reordered = bundle_copy(model.bundle), shutil.copytree(model.checkpoint, tmp_path / "reordered")
    content = json.loads((reordered / "tokenizer.json").read_text())
    content["model"]["vocab"][10:30] = reversed(content["model"]["vocab"][10:30])
    (reordered / "tokenizer.json").write_text(json.dumps(content))
    for drafter, cause in ((tiny("bart").checkpoint, "320 tokens against"), (reordered, "token 10 is")):
        done = cli("attach", bundle, drafter)
        assert f"The drafter {drafter} has another vocabulary than checkpoint: {cause}" in done.stderr
    assert Bundle.open(bundle).manifest.drafter is None


def test_a_drafter_trained_for_another_verifier_is_refused_by_name(cli, trained, tmp_path):
    other = save_checkpoint(tmp_path / "other", "t5", seed=1)
    done = cli("export", other, "-o", tmp_path / "bundle", "--drafter", trained("step")[0])
    assert "trained for checkpoint (weights" in done.stderr
    assert "not for other (weights" in done.stderr
    assert not (tmp_path / "bundle").exists()


def test_exporting_again_never_loses_a_trained_drafter(cli, model, trained, bundle_copy, tmp_path):
    bundle = bundle_copy(trained("step")[0])
    drafter, other = Bundle.open(bundle).manifest.drafter, save_checkpoint(tmp_path / "other", "t5", seed=1)
    assert cli("export", model.checkpoint, "-o", bundle).exit_code == 0
    assert "--overwrite" in cli("export", other, "-o", bundle).stderr
    assert Bundle.open(bundle).manifest.drafter == drafter
    assert "Drafter:    step" in cli("info", bundle).stdout
    assert cli("export", other, "-o", bundle, "--overwrite").exit_code == 0
    assert [path.parent.name for path in bundle.rglob("drafter*")] == ["earlier-drafters"]


def test_a_file_that_is_no_drafter_is_explained(cli, model, bundle_copy):
    bundle = bundle_copy(model.bundle)
    assert "did not write it" in cli("attach", bundle, model.checkpoint / "model.safetensors").stderr
    assert "holds no trained drafter" in cli("attach", bundle, model.bundle).stderr
