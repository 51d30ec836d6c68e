"""Every benchmark runs on t5-small, and its sides give the same output. No speed is asserted."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from blockdraft.export import export_bundle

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
    return export_bundle(T5, tmp_path_factory.mktemp("all"), task=TASK, precision="fp32,fp16,int8").folder


def test_every_peer_reaches_the_same_output(benchmark):
    assert benchmark("compare", T5, SOURCES, f"--task={TASK}").count("| 2 of 2 |") == 4


def test_every_row_of_the_drafter_table_is_scored(benchmark, tmp_path):
    bundle = export_bundle(T5, tmp_path / "bundle", task=TASK, drafter=T5).folder
    printed = benchmark("drafters", SOURCES, REFERENCES, bundle)
    assert printed.count("| 100.0 |") == 7
    assert float(re.search(r"\| bundle, exact \| ([\d.]+) \|", printed)[1]) > 3  # tokens a pass


def test_the_headline_table_keeps_its_runs_and_draws_them(benchmark, every_precision, tmp_path):
    runs, chart = tmp_path / "runs.json", tmp_path / "speed.svg"
    arguments = [*[every_precision] * 3, "--json", runs]
    measured = benchmark("table", *arguments, "--runs=1")
    redrawn = benchmark("table", *arguments, "--runs=0", "--chart", chart)
    assert measured.endswith(redrawn)
    assert "1 of 2" not in measured
    speeds = [speed for _, column, speed in json.loads(runs.read_text()) if column != "transformers"]
    assert len(speeds) == 14
    assert all(f"{speed:.2f}x" in redrawn and f"{speed:.2f}x" in chart.read_text() for speed in speeds)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_breakdown_accounts_for_the_whole_request(benchmark, every_precision, precision):
    # Without VNNI, the planner does not reach the INT8 drafter within the two short sentences.
    inputs = "examples/sentences.txt", "--limit=8"
    printed = benchmark("breakdown", every_precision, *inputs, f"--precision={precision}", "--long")
    shares = dict(re.findall(r"\| ([\w ]+) \| [\d.]+ \| ([\d.]+)% \|", printed))
    drafting = {"Drafter"} if precision == "fp32" else set()  # the INT8 drafter
    assert set(shares) == {"Encoder", "Verifier passes", "Python"} | drafting
    # Python is the remainder, so a run that was missed or counted twice would show there.
    assert 0 < float(shares["Python"]) < float(shares["Verifier passes"])
    assert float(shares["Encoder"]) > 0
    assert "A token of 512 takes" in printed
    assert printed.count("times its floor") == 4


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_peak_memory_includes_the_weights_on_both_sides(benchmark, every_precision):
    printed = benchmark("memory", every_precision, SOURCES, "--precision=fp32")
    peaks = [int(peak.replace(",", "")) for peak in re.findall(r"\| ([\d,]+) \|", printed)]
    assert len(peaks) == 2
    assert min(peaks) > 170  # MB of t5-small's layers


@pytest.mark.parametrize(
    ("name", "arguments", "agreement", "times"),
    [
        ("adaptive", [SOURCES, "--blocks=4"], r"\| 2 of 2 \|", 4),
        ("load", [SOURCES], r"\| ([1-9]\d*) of \1 \|", 4),
        ("fp16", [SOURCES], r"\b([1-9]\d*) of \1 tokens agree", 1),
        ("checks", [SOURCES, REFERENCES], r"chrF 100\.00; 0 of 2 lines warn|\b2 lines have", 3),
        ("messages", ["examples/messages.jsonl", "--limit=3"], r": 3 of 3 are the library's", 7),
        ("paragraphs", [SOURCES, "--paragraphs=1", "--sentences=2"], r"\| 2 \| 1\.00x", 1),
        ("int8", [SOURCES, REFERENCES], r"BLEU 100\.00|on 2 of 2 lines", 3),
    ],
)
def test_all_sides_agree(benchmark, every_precision, name, arguments, agreement, times):
    printed = benchmark(name, every_precision, *arguments)
    assert len(re.findall(agreement, printed)) == times, printed


def test_a_revision_runs_its_own_code(benchmark, every_precision):
    assert benchmark("revision", "HEAD", every_precision, every_precision, SOURCES).count("| 2 of 2 |") == 2
    with pytest.raises(AssertionError, match="reads up to 1"):
        benchmark("revision", "db0732e", every_precision, every_precision, SOURCES)
