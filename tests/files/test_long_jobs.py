"""`generate` works on files and pipes, and resumes when it is cut short."""

import csv
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import termios

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.servers import eventually
from tests.tiny import CORPUS

SHARES_FIXTURES = [HealthCheck.function_scoped_fixture]
TEXTS = [CORPUS[0], "", "word " * 600, 'Two\nlines, "quoted"', *CORPUS[1:]]


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("bart", max_length=7).bundle


def write_lines(path, count):
    path.write_text("".join(f"{CORPUS[index % 5][:30]} {index}\n" for index in range(count)), "utf-8")
    return path


@pytest.fixture(scope="module")
def long_job(bundle, tmp_path_factory):
    """Return an input file, and the output of a job on it that nothing interrupts."""
    source = write_lines(tmp_path_factory.mktemp("long") / "long.txt", 800)
    with start(bundle, "-i", source, stdout=subprocess.PIPE) as job:
        whole = job.communicate()[0].decode()
    assert len(whole.splitlines()) == 800
    return source, whole


def start(bundle, *flags, **settings):
    command = [sys.executable, "-m", "blockdraft", "generate", bundle, "--threads=1", "--backend=cpu", *flags]
    return subprocess.Popen(command, **{"stderr": subprocess.PIPE} | settings)


@settings(max_examples=15, suppress_health_check=SHARES_FIXTURES)
@given(
    st.lists(
        st.sampled_from(["", " ", "-", "One.", "a\u2028b\x85c\x0cd", "\x0c", "word " * 600, *CORPUS]),
        max_size=12,
    )
)
def test_output_line_n_answers_input_line_n(cli, tiny, lines):
    model = tiny("bart", max_length=7)
    done = cli("generate", model.bundle, "--batch-size=3", stdin="".join(f"{line}\r\n" for line in lines))
    alone = [model.generator.generate(line)[0] for line in lines]
    assert done.stdout.splitlines() == [" ".join(result.text.splitlines()) for result in alone]
    assert done.exit_code == any(result.error for result in alone)


@pytest.mark.parametrize(
    ("name", "flags"), [("in.txt", ""), ("in.csv", "--field=text"), ("in.jsonl", "--field=text")]
)
@settings(max_examples=10, suppress_health_check=SHARES_FIXTURES)
@given(fraction=st.floats(0, 1))
def test_a_job_cut_at_any_byte_resumes_to_the_same_output_and_status(
    cli, bundle, tmp_path, name, flags, fraction
):
    with (tmp_path / name).open("w", encoding="utf-8", newline="") as stream:
        if name == "in.csv":
            csv.writer(stream).writerows([("id", "text"), *enumerate(TEXTS)])
        else:
            stream.writelines(f"{json.dumps({'text': text}) if flags else text}\n" for text in TEXTS)
    command = (
        "generate",
        bundle,
        "-i",
        tmp_path / name,
        "-o",
        out := tmp_path / "out",
        "--threads=1",
        *flags.split(),
    )
    assert cli(*command).exit_code == 1
    whole = out.read_bytes()
    out.write_bytes(whole[: round(fraction * len(whole))])
    assert cli(*command, "--resume").exit_code == 1
    assert out.read_bytes() == whole


@pytest.mark.parametrize("ending", ["kill", "interrupt", "full disk"])
def test_a_job_that_dies_resumes_to_the_uninterrupted_output(cli, bundle, long_job, tmp_path, ending):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it ignored
        if ending == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (3001, 3001))

    source, whole = long_job
    flags = "-i", source, "-o", (out := tmp_path / "out.txt"), "--threads=1"
    with start(bundle, *flags, preexec_fn=prepare) as job:
        if ending != "full disk":
            eventually(lambda: out.exists() and out.stat().st_size)
            job.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGINT)
        stderr = job.stderr.read().decode()
    assert job.returncode == {"kill": -9, "interrupt": 130, "full disk": 1}[ending]
    assert ("--resume" in stderr) == (ending == "full disk")
    assert "Traceback" not in stderr
    assert (
        "another model, input or flags"
        in cli("generate", bundle, *flags, "--resume", "--max-new-tokens=3").stderr
    )
    done = cli("generate", bundle, *flags, "--resume")
    assert done.exit_code == 0
    assert "from before" in done.stderr
    assert out.read_text("utf-8") == whole
    assert [path.name for path in tmp_path.glob(".*")] == [".out.txt.job"]


def test_a_slow_pipe_gets_each_answer_at_once_and_a_closed_one_ends_quietly(cli, bundle):
    with start(bundle, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        for text in CORPUS[:2]:
            job.stdin.write(f"{text}\n".encode())
            assert job.stdout.readline().decode() == cli("generate", bundle, text).stdout
        job.stdout.close()
        job.stdin.write(b"More.\n")
        assert job.wait(60) == 1
        assert [line for line in job.stderr if not line.startswith(b"Line ")] == []


def test_a_terminal_gets_a_bar_and_then_a_summary(bundle, tmp_path):
    source = write_lines(tmp_path / "long.txt", 1500)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with start(bundle, "-i", source, "-o", tmp_path / "out", "--max-new-tokens=1", stderr=theirs):
        shown = b""
        while b"failed." not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"/1500 [" in shown
    assert all(part in shown for part in (b"1,500 lines in ", b"1.00 tokens a pass", b"0 warnings"))


def test_json_rows_keep_a_tables_fields(cli, bundle):
    row = json.loads(
        cli("generate", bundle, "--field=text", "--json", stdin="id;Text;error\n7;Hello.;no\n").stdout
    )
    assert row["id"] == "7"
    assert row["Text"] == "Hello."
    assert row["input_error"] == "no"
    assert "error" not in row
    assert row["text"] == cli("generate", bundle, "Hello.").stdout.strip("\n")


def test_every_command_reads_the_same_files(cli, tiny, bundle_copy, sources, tmp_path):
    model, table = tiny("t5", calm=True, max_length=14), tmp_path / "table.csv"
    rows = "".join(f"{line}é;the ferry\r\n" for line in sources.read_text("utf-8").splitlines())
    table.write_bytes(f"Source;Target\r\n{rows}".encode("cp1252"))
    bundle, reading = bundle_copy(model.bundle), ("--field=source", "--encoding=cp1252", "--threads=1")
    for command, *flags in (
        ("check", "-i", table, "--limit=2", "--checkpoint", model.checkpoint),
        ("bench", "-i", table, "--limit=2"),
        ("calibrate", "--samples", table, "--reference-field=target", "--minutes=0.01"),
        ("train", "--sources", table, "--target-field=target", "--epochs=0.2", "--width=32"),
    ):
        done = cli(command, bundle, *flags, *reading)
        assert done.exit_code == 0, done.stderr
        assert "left out" not in done.stderr
