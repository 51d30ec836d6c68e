"""Published checkpoints, downloaded from the Hugging Face Hub."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from benchmarks.workload import find_inputs, read_inputs
from blockdraft import Options
from blockdraft.export import export_bundle
from tests.conftest import Exported
from tests.drafters import accepted_tokens, full_ids, oracle
from tests.tiny import CORPUS, save_checkpoint

pytestmark = pytest.mark.real

EXAMPLES = Path(__file__).parents[2] / "examples" / "articles.txt"
ARTICLES = EXAMPLES.read_text(encoding="utf-8").splitlines()
T5, BART = "google-t5/t5-small", "facebook/bart-large-cnn"
TO_GERMAN = "translate English to German: "

PEAK_MEMORY = """
import re, sys
from blockdraft import Generator, Options
Generator.load(sys.argv[1], threads=2).generate(sys.stdin.read(), Options(truncate=True))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def test_t5_translates_as_transformers_does_with_any_drafter(published):
    model, texts = published(T5), [TO_GERMAN + text for text in CORPUS[::2]]
    answers = [model.greedy(text, max_new_tokens=512) for text in texts]
    scripts = (lambda row, at: 99, lambda row, at: 0, lambda row, at: (row + at) % 4)
    for drafter in ("none", "copy", *(oracle(model, texts, answers, right) for right in scripts)):
        options = Options(raw=True, drafter=drafter, block_size=5, batch_size=1 if drafter == "none" else 8)
        results = model.generator.generate(texts, options)
        assert [full_ids(result) for result in results] == answers
    assert accepted_tokens(results) > len(texts)
    assert results[0].text.startswith("Die Fähre")
    assert "".join(chunk.text for chunk in model.generator.stream(texts[0])) == results[0].text


@pytest.mark.large
def test_t5_matches_over_200_forced_tokens(published):
    model, text, lengths = (
        published(T5),
        "summarize: " + ARTICLES[0],
        {"min_new_tokens": 200, "max_new_tokens": 200},
    )
    assert full_ids(model.generator.generate(text, Options(**lengths))[0]) == model.greedy(text, **lengths)


@pytest.mark.large
def test_t5_matches_on_newstest(published):
    if find_inputs(name := "wmt/newstest2013.en-de.en") is None:
        pytest.skip(f"{name} is not under $BLOCKDRAFT_DATA/data")
    model, texts = published(T5), [TO_GERMAN + text for text in read_inputs(name)[:8]]
    assert [full_ids(result) for result in model.generator.generate(texts, Options(raw=True))] == [
        model.greedy(text, max_new_tokens=512) for text in texts
    ]


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        (T5, TO_GERMAN + CORPUS[0], {"num_beams": 4, "early_stopping": True, "max_new_tokens": 99}),
        pytest.param(BART, ARTICLES[0], {}, marks=pytest.mark.large),
    ],
    ids=["t5", "bart"],
)
def test_beams_match(published, name, text, settings):
    model = published(name)
    shown = {"output_scores": True, "return_dict_in_generate": True}
    expected = model.model.generate(**model.tokenizer(text, return_tensors="pt"), **settings, **shown)
    [result] = model.generator.generate(text, Options(**{"num_beams": "auto"} | settings))
    assert full_ids(result) == expected.sequences[0, 1:].tolist()
    assert result.score == pytest.approx(float(expected.sequences_scores), abs=1e-3)


@pytest.mark.large
def test_the_demo_summarises_a_hub_id_in_fewer_passes(cli, published):
    done = cli(
        "generate", T5, "--task=summarization", "-i", EXAMPLES, "--json", "--batch-size=1", "--threads=1"
    )
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    rules = {"min_length": 30, "max_length": 200, "no_repeat_ngram_size": 3}
    assert [[*row["token_ids"], 1] for row in rows] == [
        published(T5).greedy("summarize: " + article, **rules) for article in ARTICLES
    ]
    assert sum(len(row["token_ids"]) for row in rows) > 1.5 * sum(row["verifier_passes"] for row in rows)


@pytest.mark.large
def test_an_unknown_hub_id_is_explained(cli):
    done = cli("generate", "google-t5/t5-smal", "Hello.")
    assert done.exit_code == 1
    assert "Cannot find the model google-t5/t5-smal" in done.stderr


@pytest.mark.parametrize("name", [T5, pytest.param(BART, marks=pytest.mark.large)])
def test_disk_and_memory_stay_near_the_size_of_the_weights(published, name):
    weights, bundle = Path(hf_hub_download(name, "model.safetensors")).stat().st_size, published(name).bundle
    assert sum(path.stat().st_size for path in bundle.iterdir()) <= 1.15 * weights
    if sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")
    longest = " ".join(ARTICLES * 3).encode()
    kilobytes = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, bundle], input=longest)
    assert int(kilobytes) * 1024 < 1.3 * weights + 300e6


@pytest.mark.large
def test_bart_repeats_no_trigram_of_a_pasted_sentence(published):
    text = " ".join([CORPUS[0]] * 10)
    [result] = published(BART).generator.generate(text, Options(drafter="copy", block_size=25))
    ids = result.token_ids
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    assert len(trigrams) == len(set(trigrams))
    assert any(result.drafted)
    assert full_ids(result) == published(BART).greedy(text)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("limit", [{}, {"max_new_tokens": 12}], ids=str)
def test_bart_keeps_its_length_rules_on_four_words(published, limit):
    [result] = published(BART).generator.generate("The ferry is late.", Options(**limit))
    assert full_ids(result) == published(BART).greedy("The ferry is late.", **limit)
    assert result.generated_tokens == 12 if limit else result.generated_tokens >= 56


@pytest.mark.large
def test_a_model_over_2_gb_exports_and_moves(tmp_path):
    sizes = {"d_model": 1024, "d_ff": 2**15, "num_layers": 5, "num_decoder_layers": 4}
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "t5", config=sizes, max_length=8)
    export_bundle(checkpoint, tmp_path / "bundle")
    model = Exported(checkpoint, (tmp_path / "bundle").rename(tmp_path / "moved"))
    assert next(model.bundle.glob("weights*")).stat().st_size > 2**31
    assert full_ids(model.generator.generate(CORPUS[0])[0]) == model.greedy(CORPUS[0])
