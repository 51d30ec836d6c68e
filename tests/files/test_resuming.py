"""`--resume` continues the same job and no other, and an output has one writer."""

import json
import random
import subprocess
import textwrap

import pytest

from tests.files.test_long_jobs import start
from tests.servers import eventually
from tests.tiny import CORPUS

LINES = [f"{CORPUS[index % 5][index:]}\n" for index in range(12)]


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("bart", max_length=7).bundle


@pytest.fixture
def job(cli, bundle, tmp_path):
    """`job()` runs a job again. Its output has 6 of 12 lines, and `job.whole` is the complete output."""

    def run(*flags, model=bundle):
        return cli("generate", model, "-i", run.source, "-o", run.output, "--threads=1", *flags)

    run.source, run.output = tmp_path / "in.txt", tmp_path / "out.txt"
    run.source.write_text("".join(LINES), "utf-8")
    run()
    run.whole = run.output.read_bytes().splitlines(keepends=True)
    assert len(set(run.whole)) > 6
    run.output.write_bytes(b"".join(run.whole[:6]))
    return run


def assert_refused(job, cause, *flags, **settings):
    before = job.output.read_bytes()
    done = job("--resume", *flags, **settings)
    assert done.exit_code == 1, done.stderr
    assert cause in done.stderr
    assert job.output.read_bytes() == before


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*LINES[:2], "Edited.\n", *LINES[3:]], "line 3 of the input"),
        (LINES[1:], "line 1 of the input"),
        ([*LINES[:5], "\n", *LINES[5:]], "line 6 of the input"),
        (LINES[:4], "longer than the input"),
    ],
)
def test_another_input_is_refused_and_the_first_still_resumes(job, lines, cause):
    job.source.write_text("".join(lines), "utf-8")
    assert_refused(job, cause)
    job.source.write_text("".join(LINES), "utf-8")
    assert job("--resume").exit_code == 0
    assert job.output.read_bytes() == b"".join(job.whole)


@pytest.mark.parametrize(
    "flag", ["--encoding=latin-1", "--max-new-tokens=3", "--split-sentences", "--json", "--protect"]
)
def test_other_settings_are_refused_by_name(job, flag):
    assert_refused(job, f"the {flag.partition('=')[0]} differs", flag)


def test_another_prefix_is_another_job(job):
    assert_refused(job, "the model differs", "--prefix=Shorten: ")


def test_another_format_is_refused(cli, bundle, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "Hi."}\n')
    command = "generate", bundle, "-i", source, "-o", tmp_path / "out", "--resume"
    assert cli(*command, "--field=text").exit_code == 0
    assert "Cannot resume" in cli(*command, "--format=text").stderr


def test_a_finished_job_knows_its_model_wherever_that_is(job, tiny, bundle, bundle_copy):
    job("--resume")
    assert_refused(job, "the model differs", model=tiny("t5").bundle)
    assert job("--resume", "--batch-size=2", "--drafter=none", model=bundle_copy(bundle)).exit_code == 0


def test_the_input_may_grow_and_change_after_the_answered_lines(job):
    job.source.write_text("".join(LINES[:6] + LINES[::-1]), "utf-8")
    assert "18 lines" not in job("--resume").stderr
    assert job.output.read_bytes() == b"".join(job.whole[:6] + job.whole[::-1])


def test_a_correction_to_the_output_is_kept_and_a_missing_line_is_refused(job):
    job.output.write_bytes(b"".join(job.whole[1:6]))
    assert_refused(job, "last record")
    job.output.write_bytes(b"".join([b"Corrected.\n", *job.whole[1:6]]))
    job("--resume")
    assert job.output.read_bytes() == b"".join([b"Corrected.\n", *job.whole[1:]])


@pytest.mark.parametrize("kept_entries", [None, 2])
def test_a_lost_or_short_journal_loses_nothing(job, tiny, kept_entries):
    journal = job.output.with_name(".out.txt.job")
    if kept_entries:
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[: 2 + kept_entries])[:-9])
    else:
        journal.unlink()
        assert_refused(job, "not what this model", model=tiny("t5").bundle)
    done = job("--resume")
    assert "after 6 from before" in done.stderr
    assert job.output.read_bytes() == b"".join(job.whole)


@pytest.mark.parametrize("name", ["in.txt", "in.html", "in.po"])
@pytest.mark.parametrize("added", [[], ["--raw"]])
def test_a_job_of_version_2_goes_on_raw_and_by_lines_however_often_it_stops(
    cli, bundle, tmp_path, name, added
):
    (source := tmp_path / name).write_text(textwrap.fill(" ".join(CORPUS), 40), "utf-8")
    output, journal = tmp_path / "out", tmp_path / ".out.job"
    command = "generate", bundle, "--prefix=translate English to German: ", "-i", source, "-o", output
    cli(*command, "--raw", "--format=text", "--unit=line")
    whole = output.read_bytes().splitlines(keepends=True)
    settings, *entries = journal.read_text().splitlines(keepends=True)
    earlier = json.loads(settings) | {"version of Blockdraft": 2}
    del earlier["--raw"]
    journal.write_text("".join([json.dumps(earlier), "\n", *entries]))
    for kept, flags in ((2, added), (4, []), (5, ["--raw"])):
        output.write_bytes(b"".join(whole[:kept]))
        assert "the --truncate differs" in cli(*command, "--resume", "--truncate").stderr
        done = cli(*command, "--resume", *flags)
        assert f"after {kept} from before" in done.stderr
        assert done.stderr.count("An earlier release began") == 1
        assert output.read_bytes() == b"".join(whole)


def test_a_raw_job_of_this_release_is_resumed_only_as_one(job):
    job("--raw", "--overwrite")
    assert_refused(job, "the --raw differs")


@pytest.mark.parametrize("added", [b"A reviewer's note.\n", b"A reviewer's note.", b"\n", b"One.\nTwo"])
@pytest.mark.parametrize("entries", [6, 12])
def test_text_that_was_appended_is_never_dropped(job, added, entries):
    journal = job.output.with_name(".out.txt.job")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[: 1 + entries]))
    job.output.write_bytes(b"".join([*job.whole[:6], added]))
    assert_refused(job, "Cannot resume")


@pytest.mark.parametrize("added", [b"Signed.\n", b"Signed."])
def test_text_after_a_finished_job_is_never_dropped(job, added):
    job.output.write_bytes(b"".join([*job.whole, added]))
    assert_refused(job, "longer than the input")


@pytest.mark.parametrize("flags", [[], ["--json"], ["--temperature=1"], ["--unit=file"]])
def test_an_unrelated_line_with_no_end_is_not_taken_for_a_torn_record(job, flags):
    job.output.with_name(".out.txt.job").unlink()
    job.output.write_bytes(b"My only copy")
    assert_refused(job, "this job did not write", *flags)


@pytest.mark.parametrize("flags", [[], ["--json"], ["--temperature=1"]])
@pytest.mark.parametrize("zeros", [b"", b"\0" * 9])
def test_a_torn_record_is_written_again_and_that_is_said(job, flags, zeros):
    job("--overwrite", *flags)
    lines = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(lines[:7])[:-1] + zeros)
    done = job("--resume", *flags)
    assert "is incomplete, so it is written again" in done.stderr
    assert "after 6 from before" in done.stderr
    assert len(job.output.read_bytes().splitlines()) == 12
    assert "incomplete" not in job("--resume", *flags).stderr


@pytest.mark.parametrize(("precision", "is_said"), [("int8", True), ("fp32", False)])
def test_a_change_of_engine_is_said_where_it_changes_the_rounding(job, tiny, precision, is_said):
    model, flag = tiny("bart", precision="fp32,int8", max_length=7).bundle, f"--precision={precision}"
    job("--overwrite", flag, "--backend=onnxruntime", model=model)
    assert "another engine" not in job("--resume", flag, "--backend=onnxruntime", model=model).stderr
    assert ("another engine" in job("--resume", flag, "--backend=cpu", model=model).stderr) == is_said


def test_a_refused_job_leaves_no_file(cli, bundle, tmp_path):
    assert cli("generate", bundle, "Hi.", "-o", tmp_path / "out", "--drafter=model").exit_code == 1
    assert not list(tmp_path.iterdir())


def test_a_second_writer_is_refused_under_any_name(cli, bundle, tmp_path):
    (alias := tmp_path / "alias").symlink_to(output := tmp_path / "out")
    with start(bundle, "-o", output, stdin=subprocess.PIPE, bufsize=0) as first:
        first.stdin.write(b"One.\n")
        eventually(lambda: output.exists() and output.stat().st_size)
        for flags in (["-o", output], ["-o", output, "--resume"], ["-o", alias]):
            assert "Another job is writing" in cli("generate", "no such model", "Two.", *flags).stderr
        first.stdin.write(b"Three.\n")
        first.stdin.close()
        assert first.wait(60) == 0
    assert output.read_text("utf-8") == cli("generate", bundle, "One.", "Three.").stdout


@pytest.mark.large
def test_a_job_killed_20_times_equals_the_uninterrupted_one(cli, translator, tmp_path):
    rng, source, output = random.Random(0), tmp_path / "in.csv", tmp_path / "out.csv"
    rows = [f'{index},"{CORPUS[index % 5][: rng.randint(5, 30)]}\n{index}"\n' for index in range(1500)]
    source.write_text("id,text\n" + "".join(rows), "utf-8")
    flags = "-i", source, "--field=text", "--max-new-tokens=6", "--batch-size=2"
    whole, killed = cli("generate", translator.bundle, "--threads=1", *flags).stdout_bytes, 0
    for size in sorted(rng.sample(range(len(whole) // 2), 20)):
        with start(translator.bundle, *flags, "-o", output, "--resume", stderr=subprocess.DEVNULL) as process:
            eventually(lambda: output.exists() and output.stat().st_size >= size)  # noqa: B023
            process.kill()
        killed += process.returncode == -9
    assert killed == 20
    assert len(output.read_bytes()) < len(whole)
    assert cli("generate", translator.bundle, "--threads=1", *flags, "-o", output, "--resume").exit_code == 0
    assert output.read_bytes() == whole
