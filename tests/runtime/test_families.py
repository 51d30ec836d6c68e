"""What every family must pass, against `transformers`."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from blockdraft import Options
from blockdraft.engines.rows import Row, Source, Tree
from blockdraft.errors import OptionError
from blockdraft.runtime.scoring import Scorer
from blockdraft.text.tokenizer import STRUCTURAL
from tests.drafters import Scripted, full_ids, oracle
from tests.tiny import CORPUS, FAMILIES

pytestmark = pytest.mark.usefixtures("backend")

TEXTS = [*CORPUS, "a", "  Spaces   and\ttabs, ＷＩＤＥ letters and unknown 漢字 🙂 "]  # noqa: RUF001
# family: (source code, target code, the `generate` argument that names the target)
LANGUAGES = {
    "mbart": ("de_DE", "fr_XX", "decoder_start_token_id"),
    "mbart50": ("de_DE", "fr_XX", "forced_bos_token_id"),
    "m2m100": ("de", "fr", "forced_bos_token_id"),
    "nllb": ("deu_Latn", "fra_Latn", "forced_bos_token_id"),
}

every_family = pytest.mark.parametrize("family", FAMILIES)


def in_languages(model, family):
    """The same pair of languages as options for us and as settings for `transformers`."""
    if family not in LANGUAGES:
        return {}, {}
    source, target, argument = LANGUAGES[family]
    model.tokenizer.src_lang = source
    token = model.tokenizer.convert_tokens_to_ids(f"__{target}__" if family == "m2m100" else target)
    return {"source_lang": source, "target_lang": target}, {argument: token}


@pytest.fixture
def verifier(tiny, family):
    yield (verifier := tiny(family).generator.runtime.loop.verifier)  # The loop is idle.
    verifier.reset()


def assert_best_of(logits, scored):
    ids, scores = scored.best_ids, scored.best_scores
    np.testing.assert_allclose(scores, np.take_along_axis(logits, ids, -1), atol=2e-4)
    np.testing.assert_allclose(scores, -np.sort(-logits)[:, : ids.shape[-1]], atol=2e-4)


def random_ids(count, seed):
    return np.random.default_rng(seed).integers(5, 70, count).tolist()


@every_family
@pytest.mark.parametrize("lengths", [[1], [7], [200], [7, 200, 1]], ids=str)
@pytest.mark.parametrize("block", [1, 8])
def test_logits_match_at_any_shape(tiny, family, verifier, lengths, block):
    trees = {
        Row(Source.of_ids(random_ids(size, seed=size))): Tree.chain(random_ids(block, seed=size + 1))
        for size in lengths
    }
    verifier.encode(list(trees))
    scores = verifier.score(trees)
    for row, tree in trees.items():
        assert_best_of(tiny(family).logits(row.source.ids, tree.tokens), scores[row])


@every_family
def test_one_block_single_steps_and_a_rollback_give_the_same_logits(tiny, family, verifier):
    def score(tokens):
        return verifier.score({row: Tree.chain(tokens)})[row]

    row, tokens = Row(Source.of_ids(random_ids(9, seed=1))), random_ids(5, seed=2)
    logits = tiny(family).logits(row.source.ids, tokens)
    verifier.encode([row])
    assert_best_of(logits, score(tokens))
    for at, token in enumerate(tokens[:2]):
        assert_best_of(logits[at : at + 1], score([token]))
        verifier.keep(row, [0])
    score([tokens[2], *random_ids(40, seed=3)])  # all but one are rejected, after they made the cache grow
    verifier.keep(row, [0])
    assert_best_of(logits[3:], score(tokens[3:]))


@every_family
def test_200_forced_tokens_match_past_the_last_relative_bucket(tiny, family):
    source, tokens = random_ids(20, seed=1), random_ids(200, seed=2)
    assert_best_of(tiny(family).logits(source, tokens), Scorer(tiny(family).generator).score(source, tokens))


@every_family
def test_decoding_matches_with_every_drafter_alone_and_in_a_batch(tiny, family):
    model = tiny(family)
    languages, settings = in_languages(model, family)
    answers = [model.greedy(text, max_new_tokens=40, **settings) for text in TEXTS]
    assert len({token for answer in answers for token in answer}) > 10, "the model is too dull to test with"
    assert len(set(map(tuple, answers))) > 4, "the model ignores its source"
    drafters = {
        "none": "none",
        "copy": "copy",
        "perfect": oracle(model, TEXTS, answers),
        "wrong": oracle(model, TEXTS, answers, lambda row, at: 0),
        "partly right": oracle(model, TEXTS, answers, lambda row, at: (row + at) % 5),
        "out of range": Scripted(lambda sequence: [-1, 10**6]),
    }
    passes = {}
    for name, drafter in drafters.items():
        for batch_size in (1, 3) if name in ("none", "partly right") else (3,):
            options = Options(
                raw=True, drafter=drafter, block_size=7, batch_size=batch_size, max_new_tokens=40, **languages
            )
            results = model.generator.generate(TEXTS, options)
            assert [full_ids(result) for result in results] == answers, name
            passes[name] = [result.verifier_passes for result in results]
    assert [result.text for result in results] == [
        model.tokenizer.decode(answer, skip_special_tokens=True).strip() for answer in answers
    ]
    assert passes["none"] == passes["wrong"] == [len(answer) for answer in answers]
    assert passes["perfect"] == [-(-len(answer) // 8) for answer in answers]
    assert sum(passes["perfect"]) < sum(passes["partly right"]) < sum(passes["wrong"])


@every_family
@given(text=st.text(st.sampled_from("".join(CORPUS)) | st.characters(codec="utf-8"), max_size=40))
def test_source_ids_match_the_tokenizer(tiny, family, text):
    assume(not STRUCTURAL.search(text))  # these are text to us; see test_awkward_text
    model = tiny(family)
    languages, _ = in_languages(model, family)
    prompt = model.generator.prompter.build(text, Options(**languages))
    assert prompt.source_ids == model.tokenizer(text).input_ids


@every_family
@given(data=st.data())
def test_text_matches_the_tokenizer_and_settled_text_never_changes(tiny, family, data):
    model = tiny(family)
    tokenizer, size = model.generator.tokenizer, model.generator.bundle.manifest.model.target_vocabulary
    awkward = st.sampled_from(tokenizer.encode("n ' t 's 've n't . é€🙂")).filter(lambda token: token < size)
    ids = data.draw(st.lists(st.integers(0, size - 1) | awkward, max_size=20))
    text = tokenizer.decode(ids)
    assert text == model.tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert all(text.startswith(tokenizer.decode_stable(ids[:end])) for end in range(len(ids) + 1))


@every_family
def test_graphs_are_valid_onnx(tiny, family):
    graphs = list(tiny(family).bundle.glob("*.onnx"))
    assert len(graphs) == 2
    for graph in graphs:
        onnx.checker.check_model(graph, full_check=True)


@pytest.mark.parametrize("family", LANGUAGES)
def test_a_missing_or_unknown_language_lists_the_codes(tiny, family):
    source, target, _ = LANGUAGES[family]
    for options in (Options(), Options(target_lang="xx"), Options(source_lang="xx", target_lang=target)):
        with pytest.raises(OptionError, match=rf"Choose from: .*\b{source}\b.*\b{target}\b"):
            tiny(family).generator.generate(["Hello."], options)


@pytest.mark.parametrize("family", ["mbart", "nllb"])
def test_a_checkpoint_tuned_for_one_target_needs_no_language(tiny, family, caplog):
    _, settings = in_languages(tiny(family), family)
    model = tiny(family, max_length=12, **settings)
    assert full_ids(model.generator.generate(CORPUS[0], Options(raw=True))[0]) == model.greedy(CORPUS[0])
    assert f"source language to be {model.tokenizer.src_lang}" in caplog.text


def test_marian_takes_its_language_from_the_text_or_the_option(tiny):
    model = tiny("marian-multi")
    build = model.generator.prompter.build
    expected = model.tokenizer(">>fra<< The ferry leaves.").input_ids
    assert build(">>fra<< The ferry leaves.", Options()).source_ids == expected
    assert build("The ferry leaves.", Options(target_lang="fra")).source_ids == expected
    unknown, unnamed = model.generator.generate([">>xx<< Hi", "Hi"], Options(raw=True, max_new_tokens=3))
    assert re.search("no language >>xx<<.*fra, spa", unknown.error)
    assert "fra, spa" in unnamed.warnings[0]
    assert "Drop one" in model.generator.generate(">>spa<< Hi", Options(target_lang="fra"))[0].error


def test_languages_are_refused_by_a_model_without_any(tiny):
    with pytest.raises(OptionError, match="no language codes"):
        tiny("t5").generator.generate("Hello.", Options(target_lang="de"))


def test_m2m100_gives_a_generated_pad_token_no_position(tiny):
    model = tiny("nllb", suppress_tokens=[0, *range(2, 110)], no_repeat_ngram_size=2, max_length=90)
    languages, settings = in_languages(model, "nllb")
    answers = [model.greedy(text, **settings) for text in CORPUS]
    assert any(model.tokenizer.pad_token_id in answer for answer in answers)
    assert [
        full_ids(result) for result in model.generator.generate(CORPUS, Options(raw=True, **languages))
    ] == answers
