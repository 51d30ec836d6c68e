import json
import shutil
from copy import deepcopy

import pytest

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.calibration import CalibrationOptions, calibrate_bundle, search
from blockdraft.calibration.quality import METRICS
from blockdraft.calibration.report import render_report
from blockdraft.calibration.samples import Sample, read_samples
from blockdraft.calibration.trials import Run
from blockdraft.engines.tensorrt.build import build_engines
from blockdraft.errors import OptionError
from blockdraft.export import attach_drafter, export_bundle
from blockdraft.files.input_file import InputFile
from blockdraft.results import Result
from blockdraft.timing import time_drafting
from tests.backends import simulated
from tests.browser import open_page
from tests.doubles.cuda import Machine
from tests.tiny import CORPUS

QUICK = ("--minutes=0.005", "--threads=1")
MARKUP = "<script>document.title='taken'</script><b id=intruder>"


def has_measured_costs(generator):
    return generator.runtime.planner.costs.costs in dict(generator.bundle.manifest.calibration.costs).values()


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("t5", calm=True, max_length=14)


@pytest.fixture(scope="module")
def calibrated(model, trained, sources, tmp_path_factory):
    """Calibrate every precision, with a search in which each relaxed setting counts as faster."""
    folder = tmp_path_factory.mktemp("calibrated")
    bundle = export_bundle(model.checkpoint, folder / "bundle", drafter=trained("step")[0]).folder
    options = CalibrationOptions(precision="fp32,fp16,int8", minutes=0.02, max_quality_loss=100, threads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "MIN_SPEED_UP", 0)
        return bundle, calibrate_bundle(bundle, sources, options=options)


def files(bundle):
    return {path.name: path.read_bytes() for path in bundle.iterdir()}


def test_every_precision_is_added_measured_and_usable(cli, calibrated):
    bundle, findings = calibrated
    assert [entry.precision for entry in findings.precisions] == ["fp32", "fp16", "int8", "int8-qdq"]
    assert all(entry.token_agreement > 0.8 for entry in findings.precisions)
    assert findings.precisions[2].steady_outputs == 1
    assert [entry.setup.precision for entry in findings.drafting] == ["fp32", "int8"]
    assert cli("generate", bundle, CORPUS[0], "--precision=int8").exit_code == 0
    assert "Preset:     fast: beta" in cli("info", bundle).stdout


def test_costs_are_used_only_on_the_setup_that_they_were_measured_on(calibrated, caplog, monkeypatch):
    bundle, findings = calibrated
    assert Generator.load(bundle, threads=1).runtime.planner.costs.costs == findings.drafting[0].costs
    assert "default costs" not in caplog.text
    assert not has_measured_costs(Generator.load(bundle, threads=2))
    monkeypatch.setattr("blockdraft.engines.backends.cpu_name", lambda: "Abacus")
    assert not has_measured_costs(Generator.load(bundle, threads=1))
    assert "and this is Abacus" in caplog.text


def test_a_preset_is_opted_into_and_holds_only_as_it_was_confirmed(model, calibrated, bundle_copy):
    bundle, findings = calibrated
    generator, chosen = Generator.load(bundle, threads=1), findings.search.chosen
    assert [result.token_ids for result in generator.generate(CORPUS)] == [
        result.token_ids for result in model.generator.generate(CORPUS)
    ]
    named, explicit = (
        generator.generate(CORPUS, options)
        for options in (Options(preset="fast"), Options(beta=chosen.beta, tau=chosen.tau))
    )
    assert [(result.token_ids, result.drafted) for result in named] == [
        (result.token_ids, result.drafted) for result in explicit
    ]
    assert time_drafting(generator, [CORPUS], Options(preset="fast")).inputs == len(CORPUS)
    assert generator.tasks.checked(Options(preset="fast")).beta == chosen.beta > 1
    for opened, preset, message in (
        (generator, "slow", "Choose from: fast"),
        (Generator.load(bundle, precision="int8"), "fast", "confirmed in fp32"),
        (Generator(attach_drafter(bundle_copy(bundle), "none")), "fast", "another drafter"),
    ):
        with pytest.raises(OptionError, match=message):
            opened.generate("Hi.", Options(preset=preset))


def test_a_setting_that_fails_on_other_samples_is_not_chosen(model, monkeypatch):
    """Higher tau is faster here. Tau 3 harms every sample, and tau 2 only the held-out ones."""
    samples = [Sample(f"{index}", "the same good words") for index in range(40)]

    def fake_run_in_turn(generator, part, settings, seconds, min_items):
        def output(sample, tau):
            return "junk" if tau == 3 or (tau == 2 and int(sample.source) % 2) else sample.reference

        return {
            (beta, tau): Run(
                [Result(text=output(sample, tau), finish_reason="stop") for sample in part], 1 / (1 + tau)
            )
            for beta, tau in settings
        }

    monkeypatch.setattr(search, "run_interleaved", fake_run_in_turn)
    found = search.search_relaxation(
        model.generator, samples, "bleu", CalibrationOptions(max_quality_loss=1), 1
    )
    assert [entry.tau for entry in found.confirmations] == [2, 1]
    assert found.chosen.tau == 1


def test_calibration_survives_another_export_and_runs_on_tensorrt(model, calibrated, bundle_copy, sources):
    before, bundle = Bundle.open(calibrated[0]).manifest, bundle_copy(calibrated[0])
    after = export_bundle(model.checkpoint, bundle, precision="fp32,fp16,int8").manifest
    assert after.calibration == before.calibration
    assert after.precisions == before.precisions
    with simulated(Machine()):
        options = CalibrationOptions(
            precision="int8-qdq",
            backend="tensorrt",
            minutes=0.005,
            threads=1,
            checkpoint=str(model.checkpoint),
        )
        [drafting] = calibrate_bundle(bundle, sources, options=options).drafting
        build_engines(bundle, precision="int8")
        with Generator.load(bundle, precision="int8") as generator:
            assert generator.setup == drafting.setup
            assert has_measured_costs(generator)
    assert drafting.setup.backend == "tensorrt"
    assert len(Bundle.open(bundle).manifest.calibration.costs) == 3


def test_the_report_shows_text_as_text_and_needs_nothing_else(cli, model, bundle_copy, tmp_path):
    samples, report = tmp_path / "samples.txt", tmp_path / "report.html"
    samples.write_text("".join(f"{MARKUP} {index}\n" for index in range(24)))
    flags = ("--references", samples, "--report", report, "--max-quality-loss=1", "--json")
    findings = json.loads(
        cli("calibrate", bundle_copy(model.bundle), "--samples", samples, *flags, *QUICK).stdout
    )
    assert list(findings["precisions"][0]["scores"])[-1] in METRICS
    with open_page(report.as_uri()) as (page, requests):
        assert page.locator("svg").count() == 4
        assert MARKUP in page.locator(".source").first.inner_text()
        assert page.locator("#intruder").count() == 0
        assert page.title().startswith("Calibration")
        spans = findings["drafting"][0]["outputs"][0]["spans"]
        assert spans
        assert page.locator(".output").first.inner_text() == "".join(text for text, _ in spans)
        assert requests == [report.as_uri()]


def test_the_report_says_when_drafting_does_not_pay(calibrated):
    findings = deepcopy(calibrated[1])
    for speed_up in (2, 0.99):
        for drafting in findings.drafting:
            drafting.trials[1].speed_up = speed_up
        assert ("does not pay" in render_report(findings)) == (speed_up < 1)


def test_an_interrupted_run_leaves_the_bundle_as_it_was(cli, model, bundle_copy, sources, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    bundle = bundle_copy(model.bundle)
    monkeypatch.setattr("blockdraft.calibration.pipeline.try_drafting", interrupt)
    done = cli(
        "calibrate",
        bundle,
        "--samples",
        sources,
        "--precision=int8",
        "--checkpoint",
        model.checkpoint,
        *QUICK,
    )
    assert "Writing int8" in done.stderr
    assert done.exit_code != 0
    assert files(bundle) == files(model.bundle)


def test_without_fp32_or_the_checkpoint_it_does_what_it_can(cli, model, sources, tmp_path):
    checkpoint = shutil.copytree(model.checkpoint, tmp_path / "checkpoint")
    bundle = export_bundle(checkpoint, tmp_path / "bundle", precision="int8").folder
    assert "Precisions beside fp32" in cli("calibrate", bundle, "--samples", sources, *QUICK).stdout
    assert "fp32" not in Bundle.open(bundle).manifest.precisions
    shutil.rmtree(checkpoint)
    done = cli("calibrate", bundle, "--samples", sources, *QUICK)
    assert done.exit_code == 0
    assert "measured as they are" in done.stderr


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ("\n \n", [], "holds no text"),
        ("a\nb\n", ["--references=one.txt"], "one reference for each sample"),
        ("a\nb\n", ["--max-quality-loss=1"], "at least 20"),
        ("a\n", ["--max-quality-loss=-1"], "from 0 to 100"),
        ("a\n", ["--precision=int4"], "Choose from"),
        ("a\n", ["--report=nowhere/report.html"], "Cannot write nowhere"),
        ("a\n", ["--report=samples.txt"], "overwrite the input"),
        ("a\n", ["--precision=int8", "--checkpoint=other"], "not those that"),
    ],
)
def test_refusals(cli, tiny, model, bundle_copy, tmp_path, monkeypatch, lines, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples.txt").write_text(lines)
    (tmp_path / "one.txt").write_text("x\n")
    (tmp_path / "other").symlink_to(tiny("t5").checkpoint)
    done = cli("calibrate", bundle := bundle_copy(model.bundle), "--samples=samples.txt", *flags)
    assert done.exit_code != 0
    assert message in done.stderr
    assert files(bundle) == files(model.bundle)


def test_samples_are_a_bounded_choice_from_all_over_a_long_file(tmp_path):
    (path := tmp_path / "long.txt").write_text("".join(f"{index}\n" for index in range(50_000)))
    samples = read_samples(InputFile.of(path), InputFile.of(path))
    assert all(sample.source == sample.reference for sample in samples)
    assert len(samples) == 2000
    assert {int(sample.source) // 10_000 for sample in samples[:100]} == {0, 1, 2, 3, 4}


def test_rouge_is_the_f1_of_the_longest_common_subsequence():
    assert METRICS["rouge"](["red boats sail"], ["red boats never sail far"]) == pytest.approx(75)
