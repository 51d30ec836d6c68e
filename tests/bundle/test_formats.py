"""Migrating older manifests and journals. `test_releases.py` runs the releases that wrote them."""

import json

import msgspec
import pytest

from blockdraft import Generator
from blockdraft.bundle import formats
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Purpose
from blockdraft.bundle.tasks import for_task
from blockdraft.errors import BundleError, OptionError
from blockdraft.export import attach_drafter
from blockdraft.files.old_journals import migrated
from tests.tiny import CORPUS, edit_json

SETUP = {"processor": "any", "threads": 1, "backend": "cpu", "precision": "fp32", "drafter": ""}
COSTS = {"rows": [1], "widths": [1, 2], "passes": [[1.0, 1.5]], "drafter": None}
PRESET = {"beta": 2, "tau": 0.5, "metric": "chrf", "budget": 1.0, "loss": 0.5, "setup": SETUP}
TUNING = {"full": ["cache"], "unquantised": [], "peaks": {}}
CPU_ENCODER = {"name": "cpu-encoder-0123456789abcdef.onnx", "size": 0, "xxh3": "0123456789abcdef"}


@pytest.fixture
def old_bundle(tiny, bundle_copy):
    """Return a bundle whose manifest has only the fields of an older format."""

    def make(version):
        folder = bundle_copy(tiny("marian").bundle)
        stored = json.loads((folder / "manifest.json").read_text())
        del stored["purpose"], stored["base_task"]["purpose"]
        stored["format_version"], stored["origin"]["name"] = version, "Helsinki-NLP/opus-mt-de-en"
        stored["tasks"] = {"short": stored["base_task"] | {"prefix": "summarize: "}}
        stored["precisions"]["fp32"]["cpu_encoder"] = CPU_ENCODER
        stored["calibration"] = {
            "tunings": {"fp16": TUNING},
            "costs": [[SETUP, COSTS], [SETUP | {"backend": "fused"}, COSTS]],
            "presets": {"fast": PRESET},
        }
        if version == 1:
            del stored["search"], stored["tasks"], stored["base_task"], stored["probes"]
        (folder / "manifest.json").write_text(json.dumps(stored))
        (folder / CPU_ENCODER["name"]).touch()
        return folder

    return make


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_manifest_opens_in_the_current_schema_and_is_written_back_whole(old_bundle, version):
    manifest = Bundle.open(folder := old_bundle(version)).manifest
    calibration = manifest.calibration
    assert manifest.purpose == Purpose("translation", "de", "en")
    assert formats.is_current(manifest) == (version == 2)
    assert [setup.backend for setup, _ in calibration.costs] == ["onnxruntime", "fused"]
    assert calibration.presets["fast"].setup.backend == "onnxruntime"
    assert calibration.tunings["fp16"].fp32_sites == ("cache",)
    assert json.loads(msgspec.json.encode(calibration.tunings["fp16"])) == TUNING  # Journals checksum this.
    attach_drafter(folder, "none")
    assert Bundle.open(folder).manifest == manifest
    assert not (folder / CPU_ENCODER["name"]).exists()


def test_format_2_keeps_its_tasks_and_needs_no_upgrade(cli, tiny, old_bundle):
    bundle = Bundle.open(old_bundle(2))
    assert for_task(bundle, "short", None).manifest.purpose == Purpose("summarisation")
    [result] = Generator(bundle, backend="onnxruntime").generate(CORPUS[0])
    assert result.token_ids == tiny("marian").generator.generate(CORPUS[0])[0].token_ids
    assert "needs no upgrade" in cli("upgrade", bundle.folder).stderr


def test_format_1_refuses_another_prefix_with_the_remedy(old_bundle):
    with pytest.raises(OptionError, match="blockdraft upgrade"):
        for_task(Bundle.open(old_bundle(1)), None, "say: ")


@pytest.mark.parametrize("damage", [{"rules": None}, {"tasks": {"short": 3}}, {"text": []}, {"search": 3}])
def test_a_damaged_older_manifest_is_explained(old_bundle, damage):
    edit_json((folder := old_bundle(2)) / "manifest.json", **damage)
    with pytest.raises(BundleError, match=f"damaged.*{next(iter(damage))}"):
        Bundle.open(folder)


def test_a_journal_that_asked_for_sampling_has_a_temperature():
    assert migrated({"--do-sample": True}) == {"--temperature": 1.0}
    assert migrated({"--do-sample": True, "--temperature": 0.5}) == {"--temperature": 0.5}
    assert migrated({"--seed": 1}) == {"--seed": 1}
