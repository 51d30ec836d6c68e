"""No command replaces a user's work unless it is asked to, and none takes a slip for an instruction."""

import json
import re
import shlex
import subprocess
import sys

import click
import pytest

from blockdraft import Options
from blockdraft.bundle.folder import Bundle
from blockdraft.cli import main
from blockdraft.errors import InputError
from blockdraft.runtime.scoring import Scorer
from blockdraft.training import TrainingOptions, train_drafter


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("bart", max_length=7).bundle


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("One.\nTwo.\n")
    (tmp_path / "empty.txt").touch()
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shell(bundle, line):
    command = f"{shlex.join([sys.executable, '-m', 'blockdraft'])} {line.format(shlex.quote(str(bundle)))}"
    return subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)


@pytest.mark.parametrize("source", [["-i", "in.txt"], ["-i", "empty.txt"], ["Hi."]])
@pytest.mark.parametrize("name", ["out.txt", "link"])
def test_an_output_that_holds_something_is_replaced_only_if_asked(cli, bundle, folder, source, name):
    (folder / "link").symlink_to("out.txt")
    (folder / "out.txt").touch()
    assert cli("generate", bundle, "A.", "B.", "C.", "-o", name).exit_code == 0
    before = contents(folder)
    refused = cli("generate", bundle, *source, "-o", name)
    assert refused.exit_code == 1
    assert re.search("not empty.*--resume.*--overwrite", refused.stderr)
    assert cli("generate", bundle, *source, "-o", name, "--resume", "--overwrite").exit_code == 2
    assert contents(folder) == before
    assert cli("generate", bundle, *source, "-o", name, "--overwrite").exit_code == 0
    assert (folder / "out.txt").read_text("utf-8") == cli("generate", bundle, *source).stdout


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_no_flag_lets_an_output_replace_a_part_of_a_bundle(cli, bundle, bundle_copy, flags):
    before = contents(copy := bundle_copy(bundle))
    for path in before:
        assert "is a part of a bundle" in cli("generate", copy, "Hi.", "-o", path, *flags).stderr
    assert contents(copy) == before


def test_a_link_in_the_journals_place_is_not_followed(cli, bundle, folder):
    for name in (".out.job", ".out.job.new"):
        (folder / name).symlink_to("in.txt")
    assert cli("generate", bundle, "Hi.", "-o", "out").exit_code == 0
    assert (folder / "in.txt").read_text() == "One.\nTwo.\n"


def test_a_report_is_replaced_only_if_asked(cli, bundle, bundle_copy, folder):
    (folder / "report.html").write_text("Mine")
    command = "calibrate", bundle_copy(bundle), "--samples=in.txt", "--minutes=0.01"
    assert "--overwrite" in cli(*command, "--report=report.html").stderr
    assert "would overwrite the input" in cli(*command, "--report=in.txt", "--overwrite").stderr
    assert (folder / "report.html").read_text() == "Mine"
    assert cli(*command, "--report=report.html", "--overwrite").exit_code == 0
    assert "<table" in (folder / "report.html").read_text("utf-8")


def test_a_bundle_of_another_model_is_replaced_only_if_asked(cli, tiny, trained, bundle_copy):
    before = contents(copy := bundle_copy(trained("step")[0]))
    drafter = Bundle.open(copy).manifest.drafter.trained.name
    own, other = tiny("t5", calm=True, max_length=14).checkpoint, tiny("bart", max_length=7).checkpoint
    for arguments in ([other], [other, "--drafter=none"], [own, "--prefix=Shorten: "]):
        assert "--overwrite" in cli("export", *arguments, "-o", copy).stderr
        assert contents(copy) == before
    assert "is kept in" not in cli("export", own, "-o", copy).stderr
    assert Bundle.open(copy).manifest.drafter.trained.name == drafter
    assert cli("export", other, "-o", copy, "--overwrite").exit_code == 0
    assert Bundle.open(copy).manifest.model.family == "bart"
    assert (copy / "earlier-drafters" / drafter).read_bytes() == before[copy / drafter]


@pytest.mark.parametrize("successor", ["none", "sibling"])
def test_a_trained_drafter_outlives_its_place_in_the_bundle(cli, tiny, trained, bundle_copy, successor):
    copy = bundle_copy(trained("step")[0])
    before = Bundle.open(copy).manifest.drafter
    done = cli(
        "attach", copy, tiny("t5", calm=True, max_length=14).checkpoint if successor != "none" else "none"
    )
    assert Bundle.open(copy).manifest.drafter != before
    assert cli(*shlex.split(re.search("To use it again: blockdraft (.*)", done.stderr)[1])).exit_code == 0
    assert Bundle.open(copy).manifest.drafter.precisions == before.precisions


def test_a_second_training_run_spares_the_first_ones_result(tiny, bundle_copy, sources, folder):
    copy, saved = bundle_copy(tiny("t5", calm=True, max_length=14).bundle), {}
    for epochs in (0.2, 0.4):
        options = TrainingOptions(epochs=epochs, width=32, layers=1, fresh=True, device="cpu", threads=1)
        weights = train_drafter(copy, sources, options=options).weights
        saved[weights] = weights.read_bytes()
    assert len(saved) == 2
    assert {path: path.read_bytes() for path in saved} == saved


@pytest.mark.parametrize("earlier_rows", [0, 200])
def test_an_output_field_that_a_row_has_is_refused_as_in_a_table(cli, bundle, folder, earlier_rows):
    (folder / "in.jsonl").write_text('{"en": "Hi."}\n' * earlier_rows + '{"en": "Hi.", "de": "Servus."}\n')
    done = cli("generate", bundle, "-i", "in.jsonl", "--field=en", "--output-field=de")
    assert done.exit_code == 1
    assert "has a field 'de' already. Name another with --output-field" in done.stderr
    assert [json.loads(line).keys() >= {"en", "de"} for line in done.stdout.splitlines()] == [
        True
    ] * earlier_rows


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "-i", "in.jsonl", "--field", "A", "--field=B"], "--field takes one value"),
        (["generate", "-i", "in.txt", "--input", "empty.txt"], "--input takes one value"),
        (["generate", "Hi.", "--target-lang=de", "--target-lang=fr"], "--target-lang takes one value"),
        (["generate", "-i", "in.jsonl", "--field=en", "--output-field=warnings"], "a field of every result"),
        (["generate", "in.txt"], "Read it with -i"),
        (["generate", "Hi.", "misspelt.TXT"], "Read it with -i"),
        (["generate", "-"], "Read it with -i"),
        (["check", "in.txt"], "Read it with -i"),
    ],
)
def test_a_slip_on_the_command_line_is_named(cli, bundle, folder, arguments, cause):
    (folder / "in.jsonl").write_text('{"en": "Hi.", "A": "a", "B": "b"}\n')
    done = cli(arguments[0], bundle, *arguments[1:])
    assert done.exit_code
    assert cause in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("text", ["Open notes.txt", "https://example.org/a.html", "Node.js", "x" * 300])
def test_text_that_only_mentions_a_file_is_text(cli, bundle, text):
    assert cli("generate", bundle, text, "--truncate").exit_code == 0


@pytest.mark.parametrize("redirection", ["2>&1 | head -1", "2>&-", "<&- >&- 2>&-"])
def test_a_job_ends_even_if_nobody_reads_its_messages(cli, bundle, folder, redirection):
    (folder / "in.txt").write_text("A 🎉 for {name}.\n" * 300, "utf-8")
    expected = cli("generate", bundle, "-i", "in.txt", "--prefix=translate English to German: ")
    assert expected.stderr.count("\n") > 300
    done = shell(
        bundle, f"generate {{}} -i in.txt --prefix 'translate English to German: ' -o out {redirection}"
    )
    assert done.returncode == 0, done.stderr
    assert (folder / "out").read_text("utf-8") == expected.stdout


@pytest.mark.large
@pytest.mark.parametrize("redirection", ["2>&1 | true", "2>&-"])
def test_so_does_the_export_of_its_checkpoint(tiny, folder, redirection):
    done = shell(tiny("bart", max_length=7).checkpoint, "generate {} -i in.txt -o out " + redirection)
    assert done.returncode == 0
    assert (folder / "out").read_text("utf-8").count("\n") == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate {} <&-", "Standard input is closed"),
        ("generate {} Hi. >&-", "Standard output is closed"),
        ("score {} --sources - --targets in.txt <&-", "Standard input is closed"),
        ("score {} --sources in.txt --targets in.txt >> in.txt", "would overwrite the input"),
    ],
)
def test_a_stream_that_cannot_be_used_is_named(bundle, line, cause):
    done = shell(bundle, line)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ")
    assert cause in done.stderr


REQUIRED = {
    "generate": ["Hi."],
    "bench": ["-i", "in.txt"],
    "check": [],
    "score": ["--sources=in.txt", "--targets=in.txt"],
    "train": ["--sources=in.txt"],
    "calibrate": ["--samples=in.txt"],
    "serve": ["--port=0"],
    "build": [],
}


@pytest.mark.parametrize("command", REQUIRED)
def test_a_count_of_20_digits_is_refused_by_name(cli, bundle, command):
    counts = [
        each for each in main.commands[command].params if isinstance(each.type, click.types.IntParamType)
    ]
    assert counts
    for flag in (each.opts[-1] for each in counts):
        done = cli(command, bundle, *REQUIRED[command], f"{flag}={'9' * 20}")
        assert done.exit_code, flag
        assert flag in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("ids", [[5.7, 2], ["5", 2], [None], [[5, 2]], 5])
def test_an_id_that_is_no_whole_number_is_refused(tiny, ids):
    generator = tiny("bart", max_length=7).generator
    bad, good = generator.generate_from_ids([ids, [5, 2]], Options(max_new_tokens=2))
    assert "Give a list of whole numbers" in bad.error
    assert good.error is None
    if isinstance(ids, list):
        with pytest.raises(InputError, match="whole numbers"):
            Scorer(generator).score([5, 2], ids)
