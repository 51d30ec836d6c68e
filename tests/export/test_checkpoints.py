"""Checkpoints as users fine-tune them, against `transformers` in ids and in text."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import pytest
import torch
import transformers as hf

from blockdraft import Generator, Options
from blockdraft.errors import CheckpointError, OptionError
from blockdraft.export import export_bundle
from tests import tiny as tiny_models
from tests.conftest import Exported
from tests.drafters import full_ids, oracle
from tests.tiny import CORPUS, edit_json, save_checkpoint

TEXT = CORPUS[0]
SHORT = {"max_new_tokens": 12}


def exported(folder, family, tokenizer=None, config=None, **generation):
    """`tokenizer` changes the family's own, and `generation` may hold tokens in place of their ids."""

    def changed(path):
        (tokenizer or id)(made := original[2](path))
        for key, token in generation.items():
            settings[key] = made.convert_tokens_to_ids(token) if isinstance(token, str) else token
        return made

    original, settings = tiny_models.FAMILIES[family], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny_models.FAMILIES, family, (*original[:2], changed, original[3]))
        save_checkpoint(folder / "checkpoint", family, config=config)
    edit_json(folder / "checkpoint/generation_config.json", **settings)
    return Exported(folder / "checkpoint", export_bundle(folder / "checkpoint", folder / "bundle").folder)


def assert_decodes_as(model, ours, theirs, options=None, **settings):
    expected = model.greedy(theirs, **SHORT | settings)
    [result] = model.generator.generate(ours, Options(raw=True, **SHORT | (options or {})))
    assert full_ids(result) == expected
    assert result.text == model.tokenizer.decode(expected, skip_special_tokens=True).strip()
    return result


def adding(code, special=True):
    return lambda tokenizer: tokenizer.add_tokens([code], special_tokens=special)


@pytest.mark.parametrize(
    ("family", "code", "special"),
    [
        ("nllb", "tyv_Cyrl", True),
        ("nllb", "<sorbian>", False),
        ("mbart50", "hsb", True),
        ("m2m100", "__hsb__", True),
    ],
)
def test_an_added_code_is_a_target_and_a_source(tmp_path, cli, family, code, special):
    model = exported(tmp_path, family, adding(code, special), forced_bos_token_id=code)
    token = model.tokenizer.convert_tokens_to_ids(code)
    assert assert_decodes_as(model, TEXT, TEXT).token_ids[0] == token
    assert_decodes_as(model, TEXT, TEXT, {"target_lang": code})
    assert_decodes_as(model, TEXT, TEXT, {"target_lang": "none"}, forced_bos_token_id=None)
    assert model.generator.prompter.build(TEXT, Options(source_lang=code)).source_ids[0] == token
    assert cli("check", model.bundle, "--source-lang", code, "--max-new-tokens", 6).exit_code == 0


@pytest.mark.parametrize("code", [">>hsb<<", "[hsb]"])
def test_a_code_that_was_added_to_marian(tmp_path, code):
    model = exported(tmp_path, "marian-multi", adding(code))
    assert not any(
        "picks one" in text for text in assert_decodes_as(model, f"{code} {TEXT}", f"{code} {TEXT}").warnings
    )
    assert_decodes_as(model, TEXT, f"{code} {TEXT}", {"target_lang": code})
    assert_decodes_as(model, TEXT, TEXT, {"target_lang": "none"})


def test_a_code_that_marian_is_forced_to_write(tmp_path):
    model = exported(tmp_path, "marian", adding(">>hsb<<"), forced_bos_token_id=">>hsb<<")
    assert_decodes_as(model, TEXT, TEXT, {"target_lang": "hsb"})
    assert_decodes_as(model, TEXT, TEXT, {"target_lang": "none"}, forced_bos_token_id=None)


@pytest.mark.parametrize("family", ["m2m100", "mbart50", "t5"])
def test_a_model_may_need_no_code(tiny, family):
    shared = tiny(family)  # other tests set the source language of its tokenizer
    assert_decodes_as(Exported(shared.checkpoint, shared.bundle), TEXT, TEXT, {"target_lang": "none"})


@pytest.mark.parametrize(
    ("family", "source", "target", "is_legacy"),
    [
        ("mbart", "en_XX", "fr_XX", False),
        ("mbart50", "en_XX", "fr_XX", False),
        ("m2m100", "en", "fr", False),
        ("nllb", "eng_Latn", "fra_Latn", False),
        ("nllb", "eng_Latn", "fra_Latn", True),
    ],
)
def test_the_labels_that_are_scored_are_the_tokenizers(tiny, tmp_path, family, source, target, is_legacy):
    checkpoint, bundle = tiny(family).checkpoint, tiny(family).bundle
    if is_legacy:
        checkpoint = save_checkpoint(tmp_path / "checkpoint", family, forced_eos_token_id=2)
        edit_json(checkpoint / "tokenizer_config.json", legacy_behaviour=True)
        bundle = export_bundle(checkpoint, tmp_path / "bundle").folder
    model = Exported(checkpoint, bundle)
    model.tokenizer.src_lang, model.tokenizer.tgt_lang = source, target
    pair = model.tokenizer(TEXT, text_target=CORPUS[2], return_tensors="pt")
    [labels] = pair.labels.tolist()
    assert (labels[-1] != model.tokenizer.eos_token_id) == (is_legacy or family == "mbart")
    expected = model.model(**pair).logits[0].log_softmax(-1)[range(len(labels)), labels].tolist()
    [result] = model.generator.score(TEXT, CORPUS[2], Options(source_lang=source, target_lang=target))
    assert full_ids(result) == labels
    assert result.finish_reason == "stop"
    assert result.token_logprobs == pytest.approx(expected, abs=1e-3)


def test_a_decoder_that_starts_with_a_code_needs_one(tiny):
    with pytest.raises(OptionError, match="cannot be none"):
        tiny("mbart").generator.generate(TEXT, Options(target_lang="none"))


@pytest.mark.parametrize(("family", "settings"), [("mbart", "decoder_start_token_id"), ("mbart50", None)])
def test_a_vocabulary_that_was_trimmed_to_one_code(tmp_path, family, settings):
    first = tiny_models.FAMILIES[family][2](tmp_path).convert_tokens_to_ids("ar_AR")
    model = exported(tmp_path, family, config={"vocab_size": first + 1})
    model.tokenizer.src_lang = "ar_AR"
    assert_decodes_as(model, TEXT, TEXT, **({settings: first} if settings else {}))


@pytest.mark.parametrize("tag", ["<2pt>", "<formal>"])
def test_a_tag_goes_before_each_sentence(tmp_path, tag):
    model = exported(tmp_path, "t5", lambda tokenizer: tokenizer.add_tokens(["<2pt>", "<2de>", "<formal>"]))
    sentences = ["The ferry leaves.", "Tickets cost cash.", "They are asleep."]
    for text in sentences:
        assert_decodes_as(model, f"{tag} {text}", f"{tag} {text}")
    answer = model.generator.tasks.from_text(
        f"{tag} {' '.join(sentences)}", Options(raw=True, split_sentences=True)
    )
    sources = [decoding.requests[0].source.ids for decoding in answer.decodings]
    assert sources == [model.tokenizer(f"{tag} {text}").input_ids for text in sentences]
    assert_decodes_as(model, TEXT, f"<2de> {TEXT}", {"target_lang": "de"})


@pytest.mark.parametrize("rule", ["sequence_bias", "encoder_repetition_penalty"])
def test_rules_that_change_logits(tiny, cli, rule):
    plain = tiny("bart").greedy(TEXT, max_new_tokens=12)
    biases = [[[plain[0]], float("-inf")], [[plain[0] + 1], 3.5], [[plain[0] + 1, 40], 9.0], [[40, 41], 20.0]]
    model = tiny("bart", repetition_penalty=1.3, **{rule: biases if rule == "sequence_bias" else 4.0})
    expected = model.greedy(TEXT, **SHORT)
    assert expected != tiny("bart").greedy(TEXT, repetition_penalty=1.3, **SHORT)
    for right in (0, 2, 100):
        drafter = oracle(model, [TEXT], [expected], lambda row, generated, right=right: right)
        result = assert_decodes_as(model, TEXT, TEXT, {"drafter": drafter, "block_size": 4})
        assert any(result.drafted) == bool(right)
    for search in (["--num-beams", 3], ["--temperature", 1]):
        assert cli("check", model.bundle, "--max-new-tokens", 8, *search).exit_code == 0


def test_an_ordinary_token_that_ends_the_output_is_in_its_text(tiny):
    plain = tiny("t5")
    last = next(token for token in plain.greedy(TEXT, **SHORT)[3:] if plain.tokenizer.decode([token]).strip())
    model = tiny("t5", eos_token_id=[plain.tokenizer.eos_token_id, last])
    result = assert_decodes_as(model, TEXT, TEXT)
    assert result.eos_token == last
    assert "".join(chunk.text for chunk in model.generator.stream(TEXT, Options(**SHORT))) == result.text


def test_a_library_message_is_quoted_past_its_first_line(tmp_path, monkeypatch):
    def fail(*arguments, **settings):
        raise ValueError("Could not make the tokenizer from one of:\n(1) a file\nInstall the package.")

    checkpoint = save_checkpoint(tmp_path / "checkpoint", "t5")
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", fail)
    with pytest.raises(CheckpointError, match=r"one of: \(1\) a file Install the package\. "):
        export_bundle(checkpoint, tmp_path / "bundle")


def save_adapter(base, folder, added=0, kind="Lora", **config):
    """Returns the model, unmerged."""
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(base)
    torch.manual_seed(0)
    if added:
        tokenizer = hf.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"word{index}" for index in range(added)])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if config.get("trainable_token_indices") == "added":
        config["trainable_token_indices"] = list(range(len(tokenizer) - added, len(tokenizer)))
    model = peft.get_peft_model(model, getattr(peft, f"{kind}Config")(task_type="SEQ_2_SEQ_LM", **config))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {"target_modules": ["q", "v"]}),
        ("t5", {"target_modules": ["q", "lm_head"], "use_dora": True}),
        ("bart", {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["lm_head"], "added": 3}),
        ("t5", {"target_modules": ["q"], "trainable_token_indices": [4, 5, 20]}),
        ("t5-1.1", {"target_modules": ["q"], "trainable_token_indices": {"lm_head": [4, 5, 20]}}),
        ("bart", {"target_modules": ["q_proj"], "trainable_token_indices": [4, 5, 20]}),
        ("bart", {"target_modules": ["q_proj"], "trainable_token_indices": "added", "added": 3}),
        ("t5", {"target_modules": ["q"], "trainable_token_indices": "added", "added": 3}),
        ("t5", {"target_modules": ["q", "embed_tokens"]}),
        ("t5", {"kind": "LoHa", "target_modules": ["q", "lm_head"]}),
        ("bart", {"kind": "LoKr", "target_modules": ["fc1", "lm_head"]}),
        ("t5", {"kind": "IA3"}),
    ],
)
def test_an_adapter_is_merged_into_its_base(tiny, tmp_path, cli, family, config):
    base, folder = tiny(family), tmp_path / "adapter"
    adapted = save_adapter(base.checkpoint, folder, **config)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder if "added" in config else base.checkpoint)
    text = f"word1 {TEXT}"
    expected = adapted.generate(**tokenizer(text, return_tensors="pt"), **SHORT)[0, 1:].tolist()
    with Generator(export_bundle(folder, tmp_path / "bundle")) as generator:
        [result] = generator.generate(text, Options(**SHORT))
    assert full_ids(result) == expected != base.greedy(text, **SHORT)
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True).strip()


def test_an_adapter_whose_base_has_moved(tiny, tmp_path, cli):
    base, folder, bundle = tiny("t5").checkpoint, tmp_path / "adapter", tmp_path / "bundle"
    save_adapter(base, folder, target_modules=["q"])
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert "with --base" in cli("export", folder, "-o", bundle).stderr
    assert "--base" in cli("export", folder, "-o", bundle, "--base", tiny("bart").checkpoint).stderr
    assert cli("export", folder, "-o", bundle, "--base", base).exit_code == 0
    assert cli("check", bundle, "--max-new-tokens", 4).exit_code == 0
    edit_json(folder / "adapter_config.json", target_modules=["q", "k"])
    assert "lacks weights" in cli("export", folder, "-o", bundle, "--base", base).stderr


def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path):
    config = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny("t5").checkpoint)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="Fine-tune with LoRA"):
        export_bundle(tmp_path / "adapter", tmp_path / "bundle")


def test_a_weight_of_the_wrong_shape_is_named(tmp_path):
    edit_json((checkpoint := save_checkpoint(tmp_path / "checkpoint", "t5")) / "config.json", d_ff=7)
    with pytest.raises(CheckpointError, match=r"DenseReluDense.wi.weight has the shape .* implies \[7, "):
        export_bundle(checkpoint, tmp_path / "bundle")


@pytest.mark.parametrize("family", ["marian", "m2m100", "t5", "bart"])
@pytest.mark.parametrize("kept", ["", "tokenizer_config"])
def test_a_trainers_checkpoint_without_its_tokenizer_says_so(tmp_path, family, kept):
    checkpoint = save_checkpoint(tmp_path / "checkpoint-500", family)
    for path in checkpoint.iterdir():
        if path.stem not in ("config", "generation_config", "model", kept):
            path.unlink()
    with pytest.raises(CheckpointError, match=r"checkpoint-500 has no tokenizer.*save_pretrained"):
        export_bundle(checkpoint, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(404, "RevisionNotFound", "has no revision 'v9'"), (403, "GatedRepo", "is gated. Accept its terms")],
)
def test_a_refusal_of_the_hub_is_named(tmp_path, status, code, cause):
    class Hub(BaseHTTPRequestHandler):
        def refuse(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD = refuse  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": tmp_path,
            "NO_PROXY": "*",
        }
        command = [
            sys.executable,
            "-m",
            "blockdraft",
            "export",
            "some/model",
            "--revision=v9",
            "-o",
            "bundle",
        ]
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, cwd=tmp_path
        )
        hub.shutdown()
    assert cause in done.stderr


def test_diverse_beams_are_never_taken_for_plain_ones(tmp_path, cli):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "t5", num_beams=4)
    edit_json(checkpoint / "generation_config.json", num_beam_groups=2, diversity_penalty=1.0, max_length=6)
    bundle = tmp_path / "bundle"
    assert "sets num_beam_groups" in cli("export", checkpoint, "-o", bundle).stderr
    refused = cli("generate", bundle, TEXT, "--num-beams=auto")
    assert refused.exit_code == 1
    assert "num_beam_groups" in refused.stderr
    assert cli("check", bundle, "--num-beams=4").exit_code == 0


TASKS = {
    "shorten": {"prefix": "shorten: ", "max_length": 9, "no_repeat_ngram_size": 1, "num_beams": 2},
    "reword": {"prefix": "reword: ", "max_length": 15, "repetition_penalty": 1.7},
    "timed": {"prefix": "quick: ", "max_time": 1.0},
}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("own", [pytest.param("shorten", marks=pytest.mark.large), "reword"])
def test_one_bundle_serves_all_tasks(tmp_path, cli, own):
    checkpoint = save_checkpoint(
        tmp_path / "checkpoint", "t5", config={"task_specific_params": TASKS}, max_length=6
    )
    model = Exported(checkpoint, export_bundle(checkpoint, tmp_path / "bundle", task=own).folder)

    def expected(task):
        settings = {key: value for key, value in TASKS[task].items() if key not in ("prefix", "num_beams")}
        return model.greedy(TASKS[task]["prefix"] + TEXT, **settings)

    def decoded(**options):
        return full_ids(model.generator.generate(TEXT, Options(**options))[0])

    assert decoded() == expected(own)
    assert decoded(prefix="it is: ") == model.greedy(f"it is: {TEXT}")
    assert decoded(prefix="") == model.greedy(TEXT)
    for task in ("shorten", "reword"):
        assert decoded(task=task) == expected(task)
        row = json.loads(cli("generate", model.bundle, TEXT, "--task", task, "--json").stdout)
        assert row["token_ids"] == expected(task)[: len(row["token_ids"])] != []
        assert cli("check", model.bundle, "--task", task, "--num-beams", "auto").exit_code == 0
    with pytest.raises(OptionError, match="Choose from: reword, shorten"):
        decoded(task="timed")
