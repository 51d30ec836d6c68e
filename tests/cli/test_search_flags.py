"""Beams, sampling and scoring on the command line."""

import json
import shutil

import pytest

from blockdraft import Options
from tests.tiny import CORPUS, edit_json


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("bart", eos_token_id=[2, *range(100, 106)], max_length=24, num_beams=3, length_penalty=2.0)


def test_export_and_info_say_what_the_checkpoint_asks_for(cli, model, tmp_path):
    advice = "asks for 3 beams. Decoding is greedy unless you give --num-beams auto"
    assert advice in cli("export", model.checkpoint, "-o", tmp_path / "bundle").stderr
    assert advice in cli("info", model.bundle).stdout


def test_hypotheses_and_logprobs_go_into_json(cli, model):
    flags = "--num-beams=auto", "--num-hypotheses=2", "--logprobs", "--early-stopping=never"
    options = Options(num_beams=3, num_hypotheses=2, logprobs=True, early_stopping="never")
    [result] = model.generator.generate(CORPUS[0], options)
    assert "Add --json" in cli("generate", model.bundle, CORPUS[0], *flags).stderr
    for done in (
        cli("generate", model.bundle, CORPUS[0], "--json", *flags),
        cli("generate", model.bundle, "--field=text", *flags, stdin=json.dumps({"text": CORPUS[0]})),
    ):
        row = json.loads(done.stdout)
        assert [each["text"] for each in row["hypotheses"]] == [each.text for each in result.hypotheses]
        assert [row["score"], *row["token_logprobs"]] == pytest.approx(
            [result.score, *result.token_logprobs], abs=1e-4
        )


@pytest.mark.parametrize(
    "flags",
    [
        "--num-beams=auto --num-hypotheses=3 --logprobs",
        "--num-beams=4 --target-prefix=The --length-penalty=0.5 --bad-word=ferry --block-size=3",
        "--temperature=3 --top-k=80 --top-p=0.9 --repetition-penalty=1.2 --no-repeat-ngram-size=2",
    ],
)
def test_check_and_bench_take_them(cli, model, flags):
    done = cli("check", model.bundle, *CORPUS[:2], *flags.split())
    assert done.exit_code == 0, done.output
    assert "2 of 2 inputs match" in done.stdout
    done = cli("bench", model.bundle, "-i", "-", *flags.split(), stdin="Hi")
    assert "Identical outputs: 1 of 1" in done.stdout


def test_check_sees_a_beam_search_that_differs(cli, model, tmp_path):
    checkpoint = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    edit_json(checkpoint / "generation_config.json", length_penalty=0.5)
    done = cli("check", model.bundle, "--num-beams=2", "--checkpoint", checkpoint)
    assert done.exit_code == 1
    assert "hypothesis 1" in done.stdout


def test_score_writes_a_row_for_each_pair(cli, model, tmp_path):
    (table := tmp_path / "pairs.tsv").write_text(f"src\ttgt\n{CORPUS[0]}\tThe\nHi\t{'word ' * 99}\n", "utf-8")
    done = cli("score", model.bundle, "--sources", table, "--field=src", "--target-field=tgt")
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["score"] == pytest.approx(model.generator.score(CORPUS[0], "The")[0].score, abs=1e-4)
    assert done.exit_code == 1
    assert "Line 3: The target has" in done.stderr
    assert "error" in second
    (targets := tmp_path / "targets.txt").write_text("One\n")
    done = cli("score", model.bundle, "--sources=-", "--targets", targets, stdin="a\nb\n")
    assert done.exit_code == 1
    assert "targets.txt has fewer lines" in done.stderr
