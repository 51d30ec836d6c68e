"""Every benchmark runs on a small model, and its sides give the same output. No speed is asserted."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from blockdraft.export import export_bundle
from tests.speech.reference import recording

pytestmark = [pytest.mark.real, pytest.mark.large]

T5, TASK = "google-t5/t5-small", "translation_en_to_de"
ENGLISH = ["The house is small and old.", "The house is small and new."]
GERMAN = ["Das Haus ist klein und alt.", "Das Haus ist klein und neu."]
SOURCES, REFERENCES = "multi30k/test_2016_flickr.en", "multi30k/test_2016_flickr.de"


@pytest.fixture
def benchmark(tmp_path):
    """Run a benchmark, with the two sentences in place of all public data."""
    files = {
        SOURCES: ENGLISH,
        REFERENCES: GERMAN,
        "wmt/newstest2013.en-de.en": ENGLISH,
        "cnndm/articles.jsonl": [json.dumps({"source": text}) for text in ENGLISH],
    }
    for name, lines in files.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines))

    def run(name, *arguments):
        done = subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name}", *arguments],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"BLOCKDRAFT_DATA": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def every_precision(tmp_path_factory):
    return export_bundle(T5, tmp_path_factory.mktemp("all"), task=TASK, precision="fp32,int8").folder


def test_every_peer_reaches_the_same_output(benchmark):
    assert benchmark("compare", T5, SOURCES, f"--task={TASK}").count("| 2 of 2 |") == 4


def test_other_options_are_sides_and_every_side_is_scored(benchmark, every_precision):
    relaxed = json.dumps({"drafter": "int4", "block_size": 8, "beta": 3, "tau": 1})
    flags = ["--precision=int8", f"--references={REFERENCES}", f"--options={relaxed}"]
    printed = benchmark("compare", every_precision, SOURCES, *flags)
    assert printed.count("| 100.0 |") == 4
    assert float(re.search(r"} \|.*x \| ([\d.]+) \|", printed)[1]) > 3  # These are tokens a pass.


def test_the_table_gives_the_engines_gain_and_draftings_apart(benchmark, every_precision, tmp_path):
    (folder := tmp_path / "bundles").mkdir()
    for name in ("t5", "trained"):
        (folder / name).symlink_to(every_precision)
    chosen = [
        "--only=News, t5-base",
        "--only=file",
        "--only=Marian's shape, random weights, beam",
        "--share=0.07",
    ]
    lines = benchmark("table", folder, *chosen, "--revision=HEAD").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[4:]]
    assert len(rows) == 7
    for name, _, _, engine, drafting, both, same, _, same_as_head in rows:
        assert bool(drafting) == ("beam" not in name)
        assert float(engine[:-1]) * float(drafting[:-1] or 1) == pytest.approx(float(both[:-1]), rel=0.03)
        assert same == same_as_head == "2 of 2"


def test_a_revision_runs_its_own_code(benchmark, every_precision, tmp_path):
    (tmp_path / "t5").symlink_to(every_precision)
    with pytest.raises(AssertionError, match="reads up to 1"):
        benchmark("table", tmp_path, "--only=News, t5-base", "--revision=db0732e")


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_breakdown_accounts_for_the_whole_request(benchmark, every_precision, precision):
    inputs = "examples/sentences.txt", "--limit=8"
    printed = benchmark("breakdown", every_precision, *inputs, f"--precision={precision}", "--memory")
    shares = dict(re.findall(r"\| ([\w ]+) \| [\d.]+ \| ([\d.]+)% \|", printed))
    assert set(shares) == {"Encoder", "Verifier passes", "Drafter", "Python"}
    # Python is the remainder, so a run that was missed or counted twice would show there.
    assert 0 < float(shares["Python"]) < float(shares["Verifier passes"]) + float(shares["Drafter"])
    assert float(shares["Encoder"]) > 0
    assert printed.count("times its floor") == 4
    theirs, plain, drafted = map(int, re.findall(r"Peak memory, .*: (\d+) MB", printed))
    assert 60 < min(theirs, plain) <= plain < drafted  # t5-small has 60 million weights.


@pytest.mark.parametrize(
    ("name", "arguments", "agreement", "times"),
    [
        ("load", [SOURCES], r"\| ([1-9]\d*) of \1 \|", 4),
        ("translation news", [SOURCES, REFERENCES], r"chrF 100\.00; 0 of 2 lines warn|\b2 lines have", 3),
        ("translation messages", ["examples/messages.jsonl", "--limit=3"], r": 3 of 3 are the library's", 7),
        ("translation spans", ["examples/interface-strings.txt"], r"(?:inputs|intact): 200\b", 2),
    ],
)
def test_all_sides_agree(benchmark, every_precision, name, arguments, agreement, times):
    printed = benchmark(*name.split(), every_precision, *arguments)
    assert len(re.findall(agreement, printed)) == times, printed


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_both_sides_hear_the_same_speech(benchmark, tmp_path):
    row = json.loads(recording("transcripts.jsonl").read_text(encoding="utf-8").splitlines()[0])
    (folder := tmp_path / "data/speech/ljspeech").mkdir(parents=True)
    shutil.copy(recording(row["audio"]), folder)
    (folder.parent / "transcripts.jsonl").write_text(json.dumps(row))
    printed = benchmark(
        "speech", "openai/whisper-tiny", "--precisions=fp32", "--workloads", "joined", "clips"
    )
    assert printed.count("| 0.0 : 0.0 |") == 2
