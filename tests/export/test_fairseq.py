"""Reading fairseq checkpoints: their text, their variants, and files that are not what they claim."""

import copy
import io
import os
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.export import export_bundle
from blockdraft.runtime.drafting.networks import BlockDrafter
from tests.drafters import full_ids
from tests.tiny import CORPUS
from tests.tiny_fairseq import fairseq_weights, save, save_bart, save_translator

SHORT = {"max_new_tokens": 20}


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairseq")
    verifier, drafter = save_translator(folder / "checkpoint")
    return Generator(export_bundle(verifier, folder / "bundle", drafter=drafter), threads=1)


@pytest.fixture
def folder(translator, tmp_path):
    return shutil.copytree(translator.bundle.folder.with_name("checkpoint"), tmp_path / "checkpoint")


def rewrite(path, change=lambda weights: None, extra=None, options=None, **settings):
    content = torch.load(path, weights_only=False)
    change(content["model"])
    return save(path, content["model"], vars(content["args"]) | settings, extra, **options or {})


@pytest.mark.parametrize("old_format", [False, True])
def test_bart_decodes_as_transformers_does_under_its_own_names(tiny, tmp_path, old_format):
    original = tiny("bart")
    model = copy.deepcopy(original.model)
    model.final_logits_bias.zero_()  # fairseq has none
    bundle = export_bundle(save_bart(tmp_path, model, original.tokenizer, old_format), tmp_path / "bundle")
    generator = Generator(bundle, threads=1)
    for text, result in zip(CORPUS, generator.generate(CORPUS, Options(**SHORT)), strict=True):
        inputs = original.tokenizer(text, return_tensors="pt")
        assert generator.prompter.build(text, Options()).source_ids == inputs.input_ids[0].tolist()
        assert full_ids(result) == model.generate(**inputs, **SHORT)[0, 1:].tolist()
        assert result.text == original.tokenizer.decode(result.token_ids, skip_special_tokens=True).strip()


def test_norms_before_the_layers_are_read(tiny, tmp_path):
    model = copy.deepcopy(tiny("mbart50").model)
    model.final_logits_bias.zero_()
    (tmp_path / "dict.txt").write_text(
        "".join(f"w{index} 1\n" for index in range(4, model.config.vocab_size))
    )
    (tmp_path / "bpecodes").write_text("w 1 90\n")
    settings = {"arch": "transformer", "encoder_normalize_before": True, "decoder_normalize_before": True}
    bundle = export_bundle(save(tmp_path / "model.pt", fairseq_weights(model), settings), tmp_path / "bundle")
    [result] = Generator(bundle).generate_from_ids([[9, 30, 17, 2]], Options(**SHORT))
    assert full_ids(result) == model.generate(torch.tensor([[9, 30, 17, 2]]), **SHORT)[0, 1:].tolist()


def test_plain_text_is_split_into_words_and_joined_again(translator):
    plain, split = translator.tokenizer, translator.tokenizer.variant(pretokenized=True)
    ids = plain.encode("Tickets cost €12 (children: half), don't-take.")
    assert split.decode(ids) == "Tickets cost € 12 ( children : half ) , don &apos;t @-@ take ."
    assert split.encode(split.decode(ids)) == ids
    assert plain.decode(plain.encode(CORPUS[1])) == CORPUS[1]
    assert plain.decode(plain.encode("Où est la gare?")) == "Où est la gare ?"  # the target is French


@given(st.data(), st.booleans())
def test_streamed_text_is_never_taken_back(translator, data, pretokenized):
    tokenizer = translator.tokenizer.variant(pretokenized=pretokenized)
    marks = tokenizer.encode("(a-b, it's 7:45!)")
    tokens = st.integers(0, translator.bundle.manifest.model.target_vocabulary - 1) | st.sampled_from(marks)
    ids = data.draw(st.lists(tokens, max_size=16))
    assert all(
        tokenizer.decode(ids).startswith(tokenizer.decode_stable(ids[:end])) for end in range(len(ids))
    )


def test_check_compares_with_transformers_under_the_papers_drafter(cli, translator, monkeypatch):
    runs, extend = [], BlockDrafter._extend
    monkeypatch.setattr(BlockDrafter, "_extend", lambda *given: runs.append(extend(*given)))
    done = cli("check", translator.bundle.folder, *CORPUS, "--max-new-tokens=20", "--block-size=7")
    assert done.stdout.startswith("5 of 5 inputs match")
    assert runs


@pytest.mark.large
def test_generate_takes_the_file_itself(cli, translator, folder):
    done = cli(
        "generate", folder / "verifier.pt", CORPUS[0], "--raw", "--max-new-tokens=20", "--pretokenized"
    )
    [expected] = translator.generate(CORPUS[0], Options(raw=True, pretokenized=True, **SHORT))
    assert done.stdout == expected.text + "\n"


def test_files_elsewhere_are_asked_for_by_flag(cli, folder, tmp_path):
    export = ["export", shutil.move(folder / "verifier.pt", tmp_path), "-o", tmp_path / "bundle"]
    for flag, name in (("--source-dict", "dict.en.txt"), ("--bpe-codes", "bpe.40")):
        assert flag in cli(*export).stderr
        export += [flag, folder / name]
    assert cli(*export).exit_code == 0
    assert cli("check", tmp_path / "bundle", "--max-new-tokens=8").exit_code == 0


def replace_text(name, text):
    return lambda folder: (folder / name).write_text(text)


def change_weights(change):
    return lambda folder: rewrite(folder / "verifier.pt", change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replace_text("dict.en.txt", "a 1\n"), "gives 5 tokens"),
        (replace_text("dict.fr.txt", "a\n"), "is not `symbol count`"),
        (replace_text("bpe.40", "a b c d\n"), "is not a BPE merge"),
        (replace_text("bpe.40", ""), "holds no BPE merges"),
        (replace_text("verifier.pt", "text"), "Cannot read"),
        (lambda folder: (folder / "verifier.pt").unlink(), "There is no file"),
        (lambda folder: torch.save({"a": torch.ones(1)}, folder / "verifier.pt"), "not a fairseq checkpoint"),
        (lambda folder: shutil.copy(folder / "drafter.pt", folder / "verifier.pt"), "is a drafter"),
        (
            change_weights(lambda weights: weights.pop("encoder.layers.1.fc2.bias")),
            "lacks encoder.layers.1.fc2.bias",
        ),
        (
            change_weights(lambda weights: weights.update({"decoder.x": torch.ones(1)})),
            "unknown weight decoder.x",
        ),
        (
            change_weights(lambda weights: weights.update({"encoder.layers.0.fc2.bias": torch.ones(3)})),
            "the shape [3]",
        ),
    ],
)
def test_a_bad_file_is_explained(cli, folder, tmp_path, damage, message):
    damage(folder)
    done = cli("export", folder / "verifier.pt", "-o", tmp_path / "bundle")
    assert done.exit_code == 1
    assert message in done.stderr
    assert not (tmp_path / "bundle").exists()


def test_a_drafter_beside_another_dictionary_is_refused(cli, translator, folder, bundle_copy):
    for path in folder.glob("dict.*"):
        path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    done = cli("attach", bundle_copy(translator.bundle.folder), folder / "drafter.pt")
    assert "drafter.pt has another vocabulary than verifier.pt: token 4" in done.stderr


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_nothing_that_a_pickle_names_is_imported_or_run(cli, folder, tmp_path, monkeypatch, zipped):
    (tmp_path / "unexpected.py").write_text("def act(): raise SystemExit('ran')")
    monkeypatch.syspath_prepend(tmp_path)
    marker = tmp_path / "marker"
    calls = [Call(__import__("unexpected").act), Call(io.FileIO, str(marker), "w")]
    calls.append(Call(exec, f"open({str(marker)!r}, 'w')"))
    rewrite(folder / "verifier.pt", extra=calls, options={"_use_new_zipfile_serialization": zipped})
    del sys.modules["unexpected"]
    assert cli("export", folder / "verifier.pt", "-o", tmp_path / "bundle").exit_code == 0
    assert "unexpected" not in sys.modules
    assert not marker.exists()


def test_a_pickle_that_names_the_shell_is_refused(cli, folder, tmp_path):
    rewrite(folder / "verifier.pt", extra=Call(os.system, f"touch {tmp_path / 'marker'}"))
    assert "holds code" in cli("export", folder / "verifier.pt", "-o", tmp_path / "bundle").stderr
    assert not (tmp_path / "marker").exists()


def test_fairseq_flags_are_refused_for_other_models(cli, tiny, tmp_path):
    assert "fairseq" in cli("generate", tiny("t5").bundle, "Hi", "--pretokenized").stderr
    assert "fairseq" in cli("export", tiny("t5").checkpoint, "-o", tmp_path / "b", "--source-lang=en").stderr
