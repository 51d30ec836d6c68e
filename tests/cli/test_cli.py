import json
import shutil

import pytest

from blockdraft import Options
from blockdraft.bundle.contract import FORMAT_VERSION
from blockdraft.errors import OptionError
from blockdraft.export import export_bundle
from tests.tiny import CORPUS, save_checkpoint


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", max_length=14)


@pytest.fixture(scope="module")
def lines(model):
    return [model.tokenizer.decode(model.greedy(text), skip_special_tokens=True).strip() for text in CORPUS]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source.txt"
    path.write_text("\n".join(CORPUS) + "\n", encoding="utf-8")
    return path


def test_generate_reads_arguments_a_pipe_or_a_file(cli, model, lines, source, tmp_path):
    assert cli("generate", model.bundle, *CORPUS).stdout.splitlines() == lines
    assert cli("generate", model.bundle, stdin=source.read_bytes()).stdout.splitlines() == lines
    done = cli("generate", model.bundle, "-i", source, "-o", tmp_path / "out.txt")
    assert done.exit_code == 0
    assert done.stdout == ""
    assert (tmp_path / "out.txt").read_text(encoding="utf-8").splitlines() == lines


def test_a_bom_and_windows_line_ends_change_nothing(cli, model, lines):
    assert (
        cli("generate", model.bundle, stdin="\r\n".join(CORPUS).encode("utf-8-sig")).stdout.splitlines()
        == lines
    )


def test_a_stray_nul_loses_no_line(cli, model, lines):
    done = cli("generate", model.bundle, stdin=f"The fer\0ry\n{CORPUS[1]}\n")
    assert done.exit_code == 0
    assert done.stdout.splitlines()[1:] == [lines[1]]


def test_failed_lines_keep_their_position_and_set_the_status(cli, model, lines):
    text = f"{CORPUS[0]}\n{'word ' * 600}\n\n".encode() + b"caf\xe9\n" + CORPUS[1].encode()
    done = cli("generate", model.bundle, stdin=text)
    assert done.exit_code == 1
    assert done.stdout.splitlines() == [lines[0], "", "", "", lines[1]]
    _, long, broken, _ = done.stderr.splitlines()
    assert long.startswith("Line 2: ")
    assert "limit of 512" in long
    assert broken.startswith("Line 4: The line is not valid UTF-8")


def test_json_rows_have_the_documented_fields(cli, model):
    good, bad = map(
        json.loads, cli("generate", model.bundle, CORPUS[0], "word " * 600, "--json").stdout.splitlines()
    )
    assert list(good) == ["text", "token_ids", "finish_reason", "verifier_passes", "latency_ms", "warnings"]
    assert good["token_ids"] == model.greedy(CORPUS[0])
    assert good["finish_reason"] == "length"
    assert list(bad) == [*good, "error"]
    cut = cli("generate", model.bundle, "word " * 600, "--json", "--truncate")
    assert cut.exit_code == 0
    assert "truncated" in json.loads(cut.stdout)["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-beams 4 --temperature 0.7", "--num-beams"),
        ("--top-p 0.9", "sampling"),
        ("--beta 0", "--beta is 0"),
        ("--beta 17", "at most 16"),
        ("--tau -1", "--tau is -1"),
        ("--tau nan", "--tau is nan"),
        ("--block-size 0", "--block-size is 0"),
        ("--block-size 999", "at most 256"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--max-new-tokens 0", "--max-new-tokens is 0"),
        ("--min-new-tokens 9 --max-new-tokens 3", "above --max-new-tokens"),
        ("--threads 0", "--threads"),
        ("--drafter model", "no trained drafter"),
        ("--backend cuda", "CUDA"),
        ("--precision int8", "no int8 graphs"),
        ("--target-lang de", "no language codes"),
        ("--task summarization", "defines no tasks"),
        ("--colour", "No such option"),
    ],
)
def test_a_bad_flag_gets_one_message_and_preserves_the_output_file(cli, model, source, flags, message):
    before = source.read_bytes()
    done = cli("generate", model.bundle, "Hello.", "-o", source, "--overwrite", *flags.split())
    assert done.exit_code != 0
    assert done.stdout == ""
    assert done.stderr.count("Error: ") == 1
    assert source.read_bytes() == before
    assert message in done.stderr


@pytest.mark.parametrize(
    "options", [{"drafter": "psychic"}, {"beta": 1.5}, {"batch_size": None}, {"tau": "1"}]
)
def test_options_check_types_too(options):
    with pytest.raises(OptionError):
        Options(**options)


def test_bad_files_are_explained(cli, model, source, tmp_path):
    cases = {
        "Cannot read": ["generate", model.bundle, "-i", tmp_path / "absent.txt"],
        "overwrite the input": ["generate", model.bundle, "-i", source, "-o", source],
        "Check the path": ["generate", model.bundle, "Hi", "-o", tmp_path / "absent" / "out.txt"],
        "no such folder": ["generate", tmp_path / "absent", "Hi"],
        "not a bundle": ["info", model.checkpoint],
        "Cannot find the model": ["export", tmp_path / "absent", "-o", tmp_path / "bundle"],
        "not both": ["export", model.checkpoint, "-o", tmp_path / "bundle", "--task=a", "--prefix=b"],
        "from: fp32, fp16": ["export", model.checkpoint, "-o", tmp_path / "bundle", "--precision=fp8"],
    }
    for message, arguments in cases.items():
        done = cli(*arguments)
        assert done.exit_code != 0
        assert message in done.stderr


def test_export_then_info(cli, tiny, tmp_path):
    done = cli("export", tiny("nllb").checkpoint, "-o", tmp_path / "bundle")
    assert done.exit_code == 0
    assert done.stdout == ""
    described = cli("info", tmp_path / "bundle").stdout
    assert all(
        fact in described for fact in ("m2m_100", "at most 256 tokens", "deu_Latn eng_Latn fra_Latn", "fp32")
    )
    assert json.loads(cli("info", tmp_path / "bundle", "--json").stdout)["format_version"] == FORMAT_VERSION


def test_check_passes_on_samples_and_on_the_users_text(cli, tiny, source):
    bundle = tiny("nllb").bundle
    assert "2 of 2 inputs match" in cli("check", bundle, "--max-new-tokens=20").stdout
    done = cli(
        "check",
        bundle,
        "-i",
        source,
        "--source-lang=deu_Latn",
        "--target-lang=fra_Latn",
        "--max-new-tokens=20",
    )
    assert done.exit_code == 0
    assert "5 of 5 inputs match" in done.stdout


def test_check_reports_the_first_differing_token_and_its_margin(cli, model, tmp_path):
    ours = model.greedy(CORPUS[0])
    at = next(index for index, token in enumerate(ours) if index > 1 and token not in ours[:index])
    other = save_checkpoint(tmp_path / "other", "t5", max_length=14, suppress_tokens=[ours[at]])
    export_bundle(other, tmp_path / "bundle")
    logits = model.logits(model.tokenizer(CORPUS[0]).input_ids, [0, *ours[:at]])[-1]
    second, first = logits.argsort()[-2:]

    done = cli("check", tmp_path / "bundle", CORPUS[0], "--checkpoint", model.checkpoint)
    assert done.exit_code == 1
    assert f"Line 1 (drafter none, batch 1): output token {at + 1} is {second} " in done.stdout
    assert f"gives {first} " in done.stdout
    assert f"margin of {logits[first] - logits[second]:.2e}" in done.stdout


def test_check_asks_for_a_checkpoint_that_has_moved(cli, model, tmp_path):
    done = cli("check", shutil.copytree(model.bundle, tmp_path / "bundle"))
    assert done.exit_code == 1
    assert "--checkpoint" in done.stderr


def test_bench_reports_both_sides_and_skips_what_it_cannot_decode(cli, model, trained, source):
    source.write_text("\n".join([*CORPUS, "word " * 600, ""]), encoding="utf-8")
    done = cli("bench", model.bundle, "-i", source, "--json")
    figures = json.loads(done.stdout)
    assert "Line 6 is left out" in done.stderr
    assert figures["inputs"] == figures["identical"] == 5
    assert figures["plain"]["tokens_per_pass"] == 1
    assert figures["speed_up"] == pytest.approx(figures["plain"]["seconds"] / figures["drafted"]["seconds"])
    assert 0 < figures["drafted"]["median_ms"] <= figures["drafted"]["p95_ms"]
    drafted = json.loads(cli("bench", trained("step")[0], "-i", source, "--json", "--block-size=4").stdout)
    assert drafted["identical"] == 5
    assert drafted["drafted"]["tokens_per_pass"] > 1
    assert "Identical outputs: 5 of 5" in cli("bench", model.bundle, "-i", source).stdout
    source.write_text("word " * 600)
    assert "no text to time" in cli("bench", model.bundle, "-i", source).stderr
