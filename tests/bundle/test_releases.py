"""Bundles, drafters and jobs that each release wrote, with its code taken from git history.

The history holds no compiled kernels, so every release records its outputs on ONNX Runtime.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

from blockdraft import Generator, Options
from blockdraft.bundle.contract import FORMAT_VERSION
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Purpose
from blockdraft.calibration import CalibrationOptions, calibrate_bundle
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.export import attach_drafter, upgrade_bundle
from blockdraft.training import TrainingOptions, train_drafter
from tests.backends import simulated
from tests.doubles.cuda import Machine
from tests.drafters import accepted_tokens
from tests.tiny import CORPUS, save_checkpoint
from tests.tiny_fairseq import save_translator

pytestmark = pytest.mark.large

FORMATS = {"db0732e": 1, "554a935": 2}
TEXTS = [*CORPUS, "The ferry to the", "island leaves at"]
BUNDLES = ("step", "block", "sibling", "fairseq")
TASKS = {"summarization": {"prefix": "summarize: "}}
SETTINGS = [{}, {"block_size": 4}, {"beta": 3, "tau": 2}, {"beta": 3, "tau": 2, "block_size": 4}]
CASES = [
    *((name, "fp32", settings | {"max_new_tokens": 30}) for name in BUNDLES for settings in SETTINGS),
    ("step", "int8", {}),
    ("step", "fp16", {}),
    ("step", "fp32", {"preset": "fast"}),
]
CASES_SINCE_2 = [
    ("step", "fp32", {"num_beams": 3}),
    ("step", "fp32", {"task": "summarization"}),
    ("sibling", "fp32", {"num_beams": 2, "max_new_tokens": 12}),
]
JOBS = {
    "greedy.txt": ["--threads=1"],
    "int8.txt": ["--precision=int8"],
    "lines.html": ["--split-sentences"],
    # Relaxed drafts follow the costs. None are stored for two threads, so the defaults apply, and drafts pay.
    "relaxed.jsonl": ["--field=text", "--beta=2", "--max-new-tokens=9", "--threads=2"],
}
JOBS_SINCE_2 = {"beams.txt": ["--num-beams=3"], "sampled.txt": ["--do-sample", "--seed=1"]}


@dataclass
class Release:
    folder: Path
    version: int
    cases: list
    jobs: dict


@pytest.fixture(scope="module", params=FORMATS)
def release(request, tmp_path_factory, sources):
    folder, here = tmp_path_factory.mktemp(request.param), Path(__file__).parent
    version = FORMATS[request.param]
    archive = subprocess.run(
        ["git", "archive", request.param, "blockdraft"], cwd=here.parents[1], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this clone's history lacks {request.param}")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    cases, jobs = (CASES, JOBS) if version == 1 else (CASES + CASES_SINCE_2, JOBS | JOBS_SINCE_2)
    for name in jobs:
        lines = [json.dumps({"text": text}) for text in TEXTS] if name.endswith(".jsonl") else TEXTS
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    config = {"task_specific_params": TASKS}
    job = {
        "jobs": jobs,
        "folder": folder,
        "t5": save_checkpoint(folder / "t5", "t5", config=config, calm=True, max_length=14),
        "bart": save_checkpoint(folder / "bart-cnn", "bart", repetition_penalty=1.2, no_repeat_ngram_size=2),
        "fairseq": save_translator(folder / "paper"),
        "sources": sources,
        "texts": TEXTS,
        "cases": cases,
    }
    command = [sys.executable, here / "written_by_release.py", json.dumps(job, default=str)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, cwd=folder, check=True)
    assert {Bundle.open(folder / name).manifest.format_version for name in BUNDLES} == {version}
    return Release(folder, version, cases, jobs)


@pytest.fixture
def copy(release, tmp_path):
    """The copy lies beside the original, since a bundle finds its checkpoint by a relative path."""
    folder = release.folder
    return lambda name: Path(shutil.copytree(folder / name, folder / f"{name}-{tmp_path.name}"))


def assert_as_released(release, name, bundle, backend="cpu"):
    recorded, accepted = json.loads((release.folder / "recorded.json").read_text()), 0
    for (of, precision, settings), expected in zip(release.cases, recorded, strict=True):
        if of == name:
            with Generator.load(bundle, backend=backend, precision=precision, threads=1) as generator:
                results = generator.generate(TEXTS, Options(raw=True, **settings))
            assert [result.token_ids for result in results] == [row["token_ids"] for row in expected]
            if "beta" in settings or "preset" in settings:  # Then even the drafts must be the same.
                assert [result.drafted for result in results] == [row["drafted"] for row in expected]
            accepted += accepted_tokens(results)
    assert accepted


@pytest.mark.parametrize("name", BUNDLES)
def test_it_decodes_as_it_did_and_so_does_its_upgrade(release, copy, name):
    for backend in ("cpu", "onnxruntime"):
        assert_as_released(release, name, release.folder / name, backend)
    before, after = Bundle.open(bundle := copy(name)).manifest, upgrade_bundle(bundle).manifest
    if release.version > 1:
        assert after == before
        return
    assert after.format_version == FORMAT_VERSION
    assert after.purpose == before.purpose
    # The drafter's graphs are written again, and the calibration names them by their checksums.
    assert replace(after.drafter, precisions={}) == replace(before.drafter, precisions={})
    old, new = (
        side.calibration.with_setups(lambda setup: replace(setup, drafter="")) for side in (before, after)
    )
    assert new == old
    assert_as_released(release, name, bundle)


def test_it_gets_its_purposes_and_keeps_its_costs(release):
    step, _, sibling, fairseq = (Bundle.open(release.folder / name).manifest for name in BUNDLES)
    assert step.purpose == Purpose("other")
    assert sibling.purpose == Purpose("summarisation")
    assert fairseq.purpose == Purpose("translation", "en", "fr")
    assert [task.purpose.kind for task in step.tasks.values()] == ["summarisation"] * (release.version > 1)
    with Generator.load(release.folder / "step", backend="onnxruntime", threads=1) as generator:
        assert generator.setup in dict(step.calibration.costs)


def test_its_half_finished_jobs_are_finished_unless_the_input_or_the_flags_differ(cli, release):
    for name, flags in release.jobs.items():
        source, output = release.folder / name, release.folder / f"{name}.out"
        flags = [flag.replace("--do-sample", "--temperature=1") for flag in flags]
        command = "generate", release.folder / "step", "-i", source, "-o", output, "--resume", *flags
        expected, lines = answers(output), source.read_bytes().splitlines(keepends=True)
        output.write_bytes(half := b"".join(output.read_bytes().splitlines(keepends=True)[:5])[:-3])
        assert "another model, input or flags" in cli(*command, "--truncate").stderr
        source.write_bytes(b"".join(lines[1:]))
        cause = "not what this model" if release.version == 1 else "line 1 of the input"
        assert cause in cli(*command).stderr, name
        assert output.read_bytes() == half
        source.write_bytes(b"".join(lines))
        done = cli(*command)
        assert "after 4 from before" in done.stderr, name
        assert ("only its last 4" in done.stderr) == (release.version == 1)
        assert answers(output) == expected, name
        assert done.stderr.count("An earlier release began") == 1
        for added in ([], ["--raw"]):
            output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:6]))
            done = cli(*command, *added)
            assert "after 6 from before" in done.stderr, name
            assert "only its last" not in done.stderr
            assert answers(output) == expected, name


def answers(output):
    lines = output.read_text().splitlines()
    return [json.loads(line)["output"] for line in lines] if ".jsonl" in output.name else lines


def test_a_missing_feature_names_the_command_that_gives_it(cli, release, copy):
    bundle = copy("step")
    remedy = f"blockdraft upgrade {bundle}"
    flags = (
        "--num-beams=2",
        "--temperature=1",
        "--repetition-penalty=2",
        "--task=summarization",
        "--prefix=A",
    )
    if release.version == 1:
        assert remedy in cli("info", bundle).stderr
        for flag in flags:
            assert remedy in cli("generate", bundle, "Hi", flag).stderr
        forced = cli("generate", bundle, "Hi", "--target-prefix=The", "--no-repeat-ngram-size=1")
        assert forced.stdout.startswith("The")
        assert cli("upgrade", bundle).exit_code == 0
    assert remedy not in cli("info", bundle).stderr
    for flag in flags:
        assert cli("generate", bundle, "Hi", flag).exit_code == 0
    assert "needs no upgrade" in cli("upgrade", bundle).stderr


@pytest.mark.parametrize("release", ["db0732e"], indirect=True)
def test_an_upgrade_without_its_checkpoint_changes_nothing(cli, release, tiny, bundle_copy):
    moved = bundle_copy(release.folder / "step")
    assert "Name it with --checkpoint" in cli("upgrade", moved).stderr
    assert "not those that" in cli("upgrade", moved, "--checkpoint", tiny("t5").checkpoint).stderr
    assert Bundle.open(moved).manifest == Bundle.open(release.folder / "step").manifest
    assert cli("upgrade", moved, "--checkpoint", release.folder / "t5").exit_code == 0


def test_it_runs_on_tensorrt(copy):
    with simulated(Machine()):
        build_engines(bundle := copy("step"), precision="fp32", max_source_tokens=128)
        with Generator.load(bundle, backend="tensorrt", precision="fp32") as generator:
            results = generator.generate(TEXTS, Options(block_size=4))
    expected = Generator.load(bundle, backend="cpu").generate(TEXTS)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert accepted_tokens(results)


def test_its_block_drafter_trains_on_from_its_work_folder(release, copy, sources):
    bundle, work = copy("block"), release.folder / "work"
    folders = list(work.iterdir())
    options = TrainingOptions(
        kind="block", epochs=0.1, width=32, threads=1, work_dir=work, device="cpu", replace=True
    )
    outcome = train_drafter(bundle, sources, options=options)
    assert outcome.tokens_per_pass > 0.9 * outcome.rival_tokens_per_pass > 1
    assert Bundle.open(bundle).manifest.drafter.reranker
    assert list(work.iterdir()) == folders


def test_it_can_be_checked_and_given_a_drafter_again(cli, release, copy):
    bundle = copy("step")
    assert cli("check", bundle, "--precision=fp16").stdout.startswith("No overflow")
    before = Bundle.open(bundle).manifest
    attach_drafter(bundle, release.folder / "step")
    after = Bundle.open(bundle).manifest
    assert after.drafter.trained == before.drafter.trained
    assert replace(after, drafter=None) == replace(before, drafter=None)


@pytest.mark.parametrize("name", ["step", "sibling"])
def test_calibration_leaves_it_whole(release, copy, sources, name):
    before = Bundle.open(bundle := copy(name)).manifest
    options = CalibrationOptions(
        precision="int8", minutes=0.03, threads=1, decoding=Options(max_new_tokens=8)
    )
    calibrate_bundle(bundle, sources, options=options)
    after = Bundle.open(bundle).manifest
    assert after.purpose == before.purpose
    assert after.drafter.trained == before.drafter.trained
    assert {path.name for path in bundle.iterdir()} == {
        "manifest.json",
        *(file.name for file in after.files()),
    }
    for precision in after.precisions:
        for backend in ("cpu", "onnxruntime"):
            with Generator.load(bundle, backend=backend, precision=precision, threads=1) as generator:
                assert generator.generate(TEXTS[0], Options(max_new_tokens=5))[0].token_ids
    if name == "step":
        assert Generator.load(bundle).generate(TEXTS[0], Options(preset="fast"))[0].token_ids
