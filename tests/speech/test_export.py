"""Whispers as people save them, their siblings, and their graphs for a GPU."""

import json
from importlib.util import find_spec

import numpy as np
import peft
import pytest
import torch
import transformers

from blockdraft import BlockdraftError, Generator, Options
from blockdraft.bundle import contract
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.errors import CheckpointError, EngineError, OptionError
from blockdraft.export import attach_drafter, export_bundle
from blockdraft.speech.features import log_mel
from tests import backends
from tests.conftest import Exported
from tests.doubles.cuda import Machine
from tests.drafters import accepted_tokens
from tests.engines.test_probes import damage
from tests.engines.test_tensorrt_build import build
from tests.speech.reference import features, generated
from tests.tiny import edit_json
from tests.tiny_whisper import save_whisper, sound

SOUNDS = [sound(2), sound(1.2, 1)]
RAW = Options(raw=True)


def raw_ids(bundle, options=RAW, **loading):
    with Generator.load(bundle, **loading) as generator:
        return [result.token_ids for result in generator.transcribe(SOUNDS, options)]


@pytest.fixture(scope="module")
def siblings(shared, tiny):
    """`siblings(shares)` is a bundle whose drafter is a shallower copy, with the same encoder or nearly."""

    def make(folder, shares):
        model = tiny("whisper").model
        config = type(model.config).from_dict(model.config.to_dict() | {"decoder_layers": 2})
        small = type(model)(config).requires_grad_(False)
        small.load_state_dict(model.state_dict(), strict=False)
        small.model.encoder.layer_norm.bias += 0 if shares else 0.01
        small.save_pretrained(save_whisper(folder / "small"))
        export_bundle(
            tiny("whisper").checkpoint, folder / "bundle", precision="fp32,fp16", drafter=folder / "small"
        )

    return lambda shares: shared(lambda folder: make(folder, shares), "whisper-sibling", shares) / "bundle"


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("seconds", [0.001, 0.5, 1.995, 2])
def test_features_are_those_of_transformers(tmp_path, bins, seconds):
    transformers.WhisperFeatureExtractor(bins, chunk_length=2).save_pretrained(tmp_path)
    samples = sound(seconds) + np.random.default_rng(0).normal(0, 1e-3, int(seconds * 16000)).astype("f")
    ours = log_mel(samples, 100, bins).reshape(200, bins)
    np.testing.assert_allclose(ours, features(tmp_path, samples)[0].T, atol=1e-3)


@pytest.mark.parametrize("task_type", [None, "SEQ_2_SEQ_LM"])
def test_lora(tiny, tmp_path, task_type):
    base = tiny("whisper")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False, task_type=task_type
    )
    adapted = peft.get_peft_model(type(base.model).from_pretrained(base.checkpoint), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    export_bundle(tmp_path / "adapter", tmp_path / "bundle")
    expected = [generated(base, samples, adapted.get_base_model()) for samples in SOUNDS]
    assert raw_ids(tmp_path / "bundle") == expected != raw_ids(base.bundle)


def test_a_language_and_task_from_fine_tuning_are_the_defaults(tiny):
    model = tiny("whisper", language="german", task="translate", forced_decoder_ids=None)
    assert raw_ids(model.bundle) == [generated(model, samples) for samples in SOUNDS]
    assert model.generator.transcribe(SOUNDS[0], RAW)[0].language == "de"
    assert model.generator.transcribe(SOUNDS[0], Options(raw=True, language="auto"))[0].language == "en"


def test_an_old_folder_without_whispers_settings_or_feature_extractor(tiny, tmp_path):
    path = save_whisper(tmp_path / "old") / "generation_config.json"
    kept = (
        "decoder_start_token_id",
        "eos_token_id",
        "max_length",
        "suppress_tokens",
        "begin_suppress_tokens",
    )
    settings = {key: value for key, value in json.loads(path.read_text()).items() if key in kept}
    path.write_text(json.dumps(settings | {"forced_decoder_ids": [[1, 322], [2, 327], [3, 331]]}))
    (tmp_path / "old/preprocessor_config.json").unlink()
    export_bundle(tmp_path / "old", tmp_path / "bundle")
    assert raw_ids(tmp_path / "bundle") == raw_ids(tiny("whisper").bundle)


def test_other_features_and_flags_for_text_are_refused(tmp_path):
    checkpoint = save_whisper(tmp_path / "checkpoint")
    with pytest.raises(OptionError, match="prefix is for models of text"):
        export_bundle(checkpoint, tmp_path / "bundle", prefix="Say: ")
    edit_json(checkpoint / "preprocessor_config.json", n_fft=512)
    with pytest.raises(CheckpointError, match="other features"):
        export_bundle(checkpoint, tmp_path / "bundle")


def test_each_kind_of_model_refuses_the_others_work(tiny):
    whisper, t5 = tiny("whisper").generator, tiny("t5").generator
    with pytest.raises(BlockdraftError, match="Use `transcribe`"):
        whisper.generate("Hello.")
    with pytest.raises(BlockdraftError, match="Use `generate`"):
        t5.transcribe(SOUNDS)
    with pytest.raises(OptionError, match="language is for models of speech"):
        t5.generate("Hello.", Options(language="en"))
    for options, message in [
        (Options(target_lang="de"), "target_lang is for models of text"),
        (Options(language="klingon"), "Choose from: en, zh, de, es"),
        (Options(prompt="word " * 200), "Shorten it"),
        (Options(prompt="\ud800"), "not valid Unicode"),
    ]:
        with pytest.raises(OptionError, match=message):
            whisper.transcribe(SOUNDS, options)
    with pytest.raises(OptionError, match="only English"):
        tiny("whisper", multilingual=False, seed=1).generator.transcribe(SOUNDS, Options(translate=True))


@pytest.mark.every_backend
@pytest.mark.parametrize("shares", [False, True])
def test_a_sibling_drafts_and_shares_an_encoder_that_is_the_same(backend, tiny, siblings, shares):
    generator = Exported(None, siblings(shares)).generator
    inputs = generator.runtime.backend.engines["drafter"].encoder.inputs
    assert (contract.VERIFIER_STATES in inputs, contract.SOURCE_FEATURES in inputs) == (shares, not shares)
    results = generator.transcribe(SOUNDS, Options(raw=True, drafter="model", block_size=4))
    assert [result.token_ids for result in results] == [generated(tiny("whisper"), each) for each in SOUNDS]
    assert accepted_tokens(results) > 5


def test_a_sibling_must_hear_the_same(tiny, bundle_copy):
    bundle = bundle_copy(tiny("whisper").bundle)
    turbo = tiny("whisper", config={"num_mel_bins": 128, "decoder_layers": 1, "encoder_layers": 3}, seed=2)
    with pytest.raises(CheckpointError, match=r"128 mel bins.*80 mel bins"):
        attach_drafter(bundle, turbo.checkpoint)
    with pytest.raises(CheckpointError, match="reads text"):
        attach_drafter(bundle, tiny("t5").checkpoint)


def test_fp16_passes_its_probes_on_the_double_and_a_sibling_follows_a_long_prompt(
    siblings, bundle_copy, monkeypatch
):
    bundle = bundle_copy(siblings(True))
    options = Options(
        raw=True, prompt="The ferry leaves. " * 2, drafter="model", block_size=4, max_new_tokens=8
    )
    with backends.simulated(Machine()):
        build_engines(bundle, backend="tensorrt", max_block_size=15, max_new_tokens=95, max_batch_size=2)
        with Generator.load(bundle, backend="tensorrt") as generator:
            assert generator.precision == "fp16"
            assert len(generator.speech.whisper.prompt_ids(options.prompt)) > 16
            results = generator.transcribe(SOUNDS, options)
        assert [result.token_ids for result in results] == raw_ids(bundle, options, backend="cpu")
        assert accepted_tokens(results)
        damage(monkeypatch, "named_logits", lambda values: values + 0.5)
        with pytest.raises(EngineError, match="wrong answers in fp16"):
            Generator.load(bundle, backend="tensorrt")


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx has no wheel for this platform")
@pytest.mark.parametrize("shares", [True, pytest.param(False, marks=pytest.mark.large)])
def test_fp16_compiles_with_tensorrt_rtx(siblings, tmp_path, shares):
    assert len(build(siblings(shares), tmp_path)) == 4
