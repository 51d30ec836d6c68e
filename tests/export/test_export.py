"""Reading checkpoints, refusing bad ones, and publishing bundles safely."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

from blockdraft import Generator, Options
from blockdraft.bundle.staging import staged
from blockdraft.errors import BundleError, CheckpointError, OptionError
from blockdraft.export import export_bundle
from blockdraft.export.readers import READERS
from tests.drafters import full_ids
from tests.tiny import CORPUS, edit_json, save_checkpoint

SHORT = Options(max_new_tokens=10)


def decode(bundle, text=CORPUS[0], options=SHORT):
    with Generator.load(bundle) as generator:
        return full_ids(generator.generate(text, options)[0])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny("t5").checkpoint, tmp_path / "checkpoint")


@pytest.mark.parametrize("layout", ["sharded", "pickle", "half"])
def test_every_weight_layout_exports(tiny, checkpoint, tmp_path, layout):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny("t5").checkpoint)
    (checkpoint / "model.safetensors").unlink()
    if layout == "sharded":
        model.save_pretrained(checkpoint, max_shard_size="40KB")
        assert len(list(checkpoint.glob("*.safetensors"))) > 1
    elif layout == "pickle":
        torch.save(model.state_dict(), checkpoint / "pytorch_model.bin")
    else:
        model.bfloat16().save_pretrained(checkpoint)
    export_bundle(checkpoint, tmp_path / "bundle")
    inputs = tiny("t5").tokenizer(CORPUS[0], return_tensors="pt")
    assert decode(tmp_path / "bundle") == model.float().generate(**inputs, max_new_tokens=10)[0, 1:].tolist()


def test_code_in_a_pickle_is_not_run(checkpoint, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (checkpoint / "model.safetensors").unlink()
    torch.save({"shared.weight": Touch()}, checkpoint / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="Cannot read the weights"):
        export_bundle(checkpoint, tmp_path / "bundle")
    assert not (tmp_path / "touched").exists()


def test_a_decoder_deeper_than_its_encoder_matches_and_weights_are_stored_once(tiny):
    model = tiny("t5", config={"num_decoder_layers": 4})
    assert decode(model.bundle) == model.greedy(CORPUS[0], max_new_tokens=10, use_cache=False)
    stored = next(model.bundle.glob("weights*")).stat().st_size
    assert stored < 1.05 * (model.checkpoint / "model.safetensors").stat().st_size


def test_a_task_gives_its_prefix_and_rules(tiny, checkpoint, tmp_path, caplog):
    rules = {"min_length": 8, "max_length": 15, "no_repeat_ngram_size": 1}
    edit_json(
        checkpoint / "config.json",
        task_specific_params={"short": {"prefix": "cut: ", "num_beams": 4, **rules}},
    )
    export_bundle(checkpoint, tmp_path / "bundle", task="short")
    assert decode(tmp_path / "bundle", options=None) == tiny("t5").greedy("cut: " + CORPUS[0], **rules)
    assert caplog.text.count("4 beams") == caplog.text.count("greedy") == 1
    export_bundle(checkpoint, tmp_path / "bundle", prefix="say: ", overwrite=True)
    assert decode(tmp_path / "bundle") == tiny("t5").greedy("say: " + CORPUS[0], max_new_tokens=10)
    with pytest.raises(CheckpointError, match=r"no task 'long'.*short"):
        export_bundle(checkpoint, tmp_path / "bundle", task="long")


def test_rules_are_read_from_an_old_config_json(tiny, checkpoint, tmp_path):
    (checkpoint / "generation_config.json").unlink()
    edit_json(checkpoint / "config.json", max_length=9, no_repeat_ngram_size=1)
    export_bundle(checkpoint, tmp_path / "bundle")
    expected = tiny("t5").greedy(CORPUS[0], max_length=9, no_repeat_ngram_size=1)
    assert decode(tmp_path / "bundle", options=None) == expected


def test_the_source_limit_can_be_raised_only_without_a_position_table(tiny, tmp_path):
    bundle = export_bundle(tiny("t5").checkpoint, tmp_path / "bundle", max_source_tokens=2000)
    assert bundle.manifest.model.max_source_tokens == 2000
    with pytest.raises(OptionError, match="256 positions"):
        export_bundle(tiny("bart").checkpoint, tmp_path / "bundle", max_source_tokens=2000)
    with pytest.raises(OptionError, match="no room for text"):
        export_bundle(tiny("bart").checkpoint, tmp_path / "other", max_source_tokens=2)


def edit_weights(folder, change):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    change(weights, "decoder.final_layer_norm.weight")
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


FAULTS = {
    "family 'gpt2'.*bart, m2m_100": lambda folder: edit_json(folder / "config.json", model_type="gpt2"),
    "T5EncoderModel": lambda folder: edit_json(folder / "config.json", architectures=["T5EncoderModel"]),
    "activation 'tanh'": lambda folder: edit_json(
        folder / "config.json", dense_act_fn="tanh", feed_forward_proj="tanh"
    ),
    "sets guidance_scale": lambda folder: edit_json(folder / "generation_config.json", guidance_scale=2.0),
    "token 9999 is outside": lambda folder: edit_json(
        folder / "generation_config.json", suppress_tokens=[9999]
    ),
    "settings are invalid": lambda folder: edit_json(folder / "generation_config.json", max_length="long"),
    "read the generation_config.json": lambda folder: (folder / "generation_config.json").write_text("{"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "read the config.json": lambda folder: (folder / "config.json").write_text("{"),
    "no tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "read the tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{"),
    "read the weights": lambda folder: (folder / "model.safetensors").write_bytes(b"short"),
    "lacks 1 of": lambda folder: edit_weights(folder, dict.pop),
    "logits are off by nan": lambda folder: edit_weights(
        folder, lambda weights, name: weights[name].fill_(torch.nan)
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_refused_and_leaves_nothing(checkpoint, tmp_path, message):
    FAULTS[message](checkpoint)
    with pytest.raises(CheckpointError, match=message):
        export_bundle(checkpoint, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_a_wrong_graph_is_never_published_even_if_its_tokens_agree(tiny, checkpoint, tmp_path, monkeypatch):
    bundle = shutil.copytree(tiny("bart").bundle, tmp_path / "bundle")
    read = READERS["t5"]
    monkeypatch.setitem(READERS, "t5", lambda model: replace(read(model), output_scale=1.0))
    with pytest.raises(CheckpointError, match="logits are off"):
        export_bundle(checkpoint, bundle, overwrite=True)
    assert contents(bundle) == contents(tiny("bart").bundle)


def test_a_misread_rule_is_never_published(tmp_path, monkeypatch):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "bart", forced_bos_token_id=0)
    monkeypatch.setattr("blockdraft.runtime.search.rules.RuleBook.forced", lambda self, generated: None)
    with pytest.raises(CheckpointError, match="output token 1 is"):
        export_bundle(checkpoint, tmp_path / "bundle")


KILLED_BEFORE_THE_MANIFEST = """
import os, pathlib, signal, sys
from blockdraft.export import export_bundle
replace = pathlib.Path.replace
def die_first(path, target):
    if path.name == "manifest.json":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = die_first
export_bundle(*sys.argv[1:], overwrite=True)
"""


@pytest.mark.large
def test_a_kill_at_the_last_moment_preserves_the_old_bundle_and_the_next_export_cleans_up(tiny, tmp_path):
    bundle = shutil.copytree(tiny("bart").bundle, tmp_path / "bundle")
    (bundle / "notes.txt").write_text("mine")
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_BEFORE_THE_MANIFEST, tiny("marian").checkpoint, bundle]
    )
    assert killed.returncode == -signal.SIGKILL
    assert decode(bundle) == decode(tiny("bart").bundle)
    exported = export_bundle(tiny("t5").checkpoint, bundle, overwrite=True)
    assert decode(bundle) == decode(tiny("t5").bundle)
    expected = {"manifest.json", "notes.txt", *(file.name for file in exported.manifest.files())}
    assert {path.name for path in bundle.iterdir()} == expected


def test_an_interrupt_leaves_no_partial_bundle(checkpoint, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("blockdraft.export.pipeline.self_check", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_bundle(checkpoint, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_a_destination_that_is_taken_is_refused(checkpoint, tmp_path):
    before = contents(checkpoint)
    for destination in (checkpoint, checkpoint / "config.json"):
        with pytest.raises(BundleError, match="exists and is not a bundle"):
            export_bundle(checkpoint, destination)
    assert contents(checkpoint) == before
    with staged(tmp_path / "busy"), pytest.raises(BundleError, match="Another process"):
        export_bundle(checkpoint, tmp_path / "busy")


def test_a_bundle_holds_no_absolute_path(tiny):
    model = tiny("marian")
    assert json.loads((model.bundle / "manifest.json").read_text())["origin"]["folder"] == "../checkpoint"
    assert not any(
        str(model.bundle.parent).encode() in content for content in contents(model.bundle).values()
    )
