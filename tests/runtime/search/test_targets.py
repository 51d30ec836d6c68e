"""Scores, forced prefixes and rules for one call, against `transformers`."""

import pytest
import torch

from blockdraft import Options
from blockdraft.errors import InputError, OptionError
from tests.drafters import accepted_tokens, full_ids, oracle
from tests.tiny import CORPUS

pytestmark = pytest.mark.usefixtures("backend")

BART = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "no_repeat_ngram_size": 2, "max_length": 60}


def teacher_forced(model, text, ids):
    start = model.model.generation_config.decoder_start_token_id
    logits = torch.tensor(model.logits(model.tokenizer(text).input_ids, [start, *ids[:-1]]))
    return logits.log_softmax(-1)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize(
    ("family", "rules"), [("t5", {}), ("bart", BART), ("bart", {}), ("marian-separate", {})]
)
def test_scores_are_those_of_the_labels_in_one_pass(tiny, family, rules):
    model, targets = tiny(family, **rules), ["Où est la gare?", "", "the the the", "-"]
    sources = [*CORPUS[:3], "?"]
    for source, target, result in zip(sources, targets, model.generator.score(sources, targets), strict=True):
        labels = model.tokenizer(text_target=target).input_ids
        assert full_ids(result) == labels
        assert result.verifier_passes == 1
        assert result.finish_reason == "stop"
        assert result.token_logprobs == pytest.approx(teacher_forced(model, source, labels), abs=1e-3)
        assert ("scored as <unk>" in " ".join(result.warnings)) == (model.tokenizer.unk_token_id in labels)
        assert result.score == pytest.approx(sum(result.token_logprobs))


def test_a_long_target_is_scored_and_a_bad_one_fails_alone(tiny):
    model = tiny("bart")
    long, over, missing = model.generator.score(CORPUS[:3], [" ".join(CORPUS[:2]), "word " * 400, None])
    assert long.token_logprobs == pytest.approx(teacher_forced(model, CORPUS[0], full_ids(long)), abs=1e-3)
    assert "room for 256" in over.error
    assert "target is of type NoneType" in missing.error
    for targets in (CORPUS[:1], iter(CORPUS)):
        with pytest.raises(InputError, match="as many targets"):
            model.generator.score(CORPUS[:2], targets)


@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3}, {"temperature": 2, "seed": 0}, {"beta": 3}, {"repetition_penalty": 2}]
)
def test_logprobs_are_the_models_own_under_any_search(tiny, search):
    model = tiny("bart", **BART)
    [result] = model.generator.generate(
        CORPUS[0], Options(logprobs=True, top_logprobs=2, max_new_tokens=9, **search)
    )
    assert result.token_logprobs == pytest.approx(
        teacher_forced(model, CORPUS[0], full_ids(result)), abs=1e-3
    )
    best, logprob = next(iter(result.top_logprobs[1].items()))
    assert len(result.top_logprobs) == 9
    assert logprob == pytest.approx(teacher_forced(model, CORPUS[0], [0, best])[1], abs=1e-3)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("lengths", [{}, {"max_new_tokens": 5, "min_new_tokens": 3}])
def test_each_input_goes_on_from_its_own_prefix(tiny, beams, lengths):
    model, prefixes = tiny("bart", **BART), ["The ferry to the the the ", None, "Où"]
    options = Options(target_prefix=prefixes, num_beams=beams, drafter="none", **lengths)
    for text, prefix, result in zip(
        CORPUS, prefixes, model.generator.generate(CORPUS[:3], options), strict=False
    ):
        forced = [2, *(model.tokenizer(prefix.strip()).input_ids[:-1] if prefix else [])]
        inputs = model.tokenizer(text, return_tensors="pt") | {"decoder_input_ids": torch.tensor([forced])}
        expected = model.model.generate(**inputs, num_beams=beams, **lengths)[0, 1:].tolist()
        assert full_ids(result) == expected
        assert result.text.startswith((prefix or "").strip())
        assert beams > 1 or result.verifier_passes == len(expected) - len(forced) + 1


def test_a_prefix_that_cannot_be_forced_is_explained(tiny):
    generator = tiny("t5", max_length=14).generator
    unknown, long = generator.generate(CORPUS[:2], Options(target_prefix=["{", CORPUS[0]]))
    assert "cannot write" in unknown.error
    assert "room for 12" in long.error
    with pytest.raises(OptionError, match="lists 2 texts"):
        generator.generate(CORPUS, Options(target_prefix=["a", "b"]))


@pytest.mark.parametrize(
    "exported", [{}, {"repetition_penalty": 1.4, "encoder_no_repeat_ngram_size": 2, "max_length": 12}]
)
@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 1.0},
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.5, "no_repeat_ngram_size": 2},
    ],
)
def test_a_call_overrides_the_checkpoints_rules(tiny, exported, rules):
    model, rules = tiny("bart", **exported), rules | {"max_new_tokens": 11}
    answers = [model.greedy(text, **rules) for text in CORPUS[:2]]
    drafter = oracle(model, CORPUS[:2], answers, lambda row, at: 3)
    results = model.generator.generate(CORPUS[:2], Options(drafter=drafter, block_size=5, **rules))
    assert list(map(full_ids, results)) == answers
    assert accepted_tokens(results) > 0


def test_a_bad_word_is_never_written(tiny):
    model = tiny("t5", max_length=14)
    plain = model.greedy(CORPUS[0])
    spans = [plain[start : start + size] for size in (1, 2) for start in range(len(plain) - 2)]
    words = {model.tokenizer.decode(ids): ids for ids in spans}
    words = {
        word: ids
        for word, ids in words.items()
        if word.strip() and model.tokenizer(word).input_ids[:-1] == ids
    }
    [result] = model.generator.generate(CORPUS[0], Options(bad_word=list(words)))
    assert full_ids(result) == model.greedy(CORPUS[0], bad_words_ids=list(words.values())) != plain
    with pytest.raises(OptionError, match="cannot write"):
        model.generator.generate("Hi", Options(bad_word="{"))
