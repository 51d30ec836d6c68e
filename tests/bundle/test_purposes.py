"""What a model is for: the decision, the user's correction, and the purpose of one input."""

import pytest

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Languages
from blockdraft.bundle.purposes import parse_purpose
from blockdraft.bundle.tasks import task_view
from blockdraft.calibration import CalibrationOptions, calibrate_bundle
from blockdraft.calibration.quality import default_metrics
from blockdraft.errors import OptionError
from blockdraft.export import attach_drafter
from blockdraft.text.instructions import purpose_of
from tests.bundle.manifests import as_exported
from tests.tiny import save_checkpoint

TAGS = Languages({"fra": 3, "spa": 4}, "source")


@pytest.fixture
def exported(tiny):
    return lambda *arguments, **facts: (
        as_exported(Bundle.open(tiny("t5").bundle), *arguments, **facts).manifest
    )


@pytest.mark.parametrize(
    ("family", "facts", "purpose"),
    [
        ("marian", {}, "translation"),
        ("marian", {"name": "Helsinki-NLP/opus-mt-tc-big-en-es"}, "translation from en to es"),
        ("marian", {"name": "opus-mt-mul-en"}, "translation to en"),
        ("marian", {"name": "opus-mt-en-ROMANCE"}, "translation from en"),
        ("marian", {"name": "news-cnn", "pair": ("deu", "eng")}, "translation from de to en"),
        ("marian", {"prefix": "formal: ", "pair": ("de", "en")}, "translation from de to en"),
        ("m2m_100", {}, "translation"),
        ("mbart", {}, "translation"),
        ("mbart", {"name": "mbart-large-cc25-xsum", "languages": TAGS}, "summarisation"),
        ("pegasus", {}, "summarisation"),
        ("bart", {}, "other"),
        ("bart", {"name": "facebook/bart-large-cnn"}, "summarisation"),
        ("bart", {"min_new_tokens": 55}, "summarisation"),
        ("fairseq", {}, "translation"),
        ("fairseq", {"before": (0,), "name": "bart.xsum-cnn.pt"}, "summarisation"),
        ("t5", {}, "other"),
        ("t5", {"name": "McNnally/tuned", "prefix": "fix: "}, "other"),
        ("t5", {"languages": TAGS}, "translation"),
        ("t5", {"prefix": "summarize: "}, "summarisation"),
        ("t5", {"task": "translation_en_to_ceb", "prefix": "1: "}, "translation from en to ceb"),
        ("t5", {"name": "t5-cnn", "prefix": "translate Greek to German: "}, "translation from el to de"),
        ("t5", {"prefix": "Please translate it into Romanian: "}, "translation to ro"),
        ("mt5", {"prefix": "translate de to en: "}, "translation from de to en"),
    ],
)
def test_the_decision(exported, family, facts, purpose):
    assert str(exported(family, **facts).purpose) == purpose


@pytest.mark.parametrize(
    ("family", "facts", "text", "purpose"),
    [
        ("t5", {}, "translate English to French: Hi.", "translation from en to fr"),
        ("t5", {}, " Translate this: go to German lessons.", "translation"),
        ("t5", {}, "summarize: It rained.", "summarisation"),
        ("t5", {}, "Summary: It rained.", "summarisation"),
        ("t5", {}, "Translators went to France.", "other"),
        ("t5", {}, "We translate English to French.", "other"),
        ("t5", {"prefix": "fix: "}, "summarize: It rained.", "other"),
        ("t5", {"purpose": "translation"}, "translate German to English: Ja.", "translation from de to en"),
        ("t5", {"languages": TAGS}, "translate German to English: Ja.", "translation"),
        ("marian", {"pair": ("en", "de")}, "Translate English to French.", "translation from en to de"),
        ("marian", {}, "Summarize the report.", "translation"),
        ("pegasus", {}, "Translate this, said the judge.", "summarisation"),
    ],
)
def test_an_inputs_instruction_counts_only_where_it_adds_to_the_bundle(
    exported, family, facts, text, purpose
):
    assert str(purpose_of(exported(family, **facts), text)) == purpose


def test_a_callers_prefix_has_its_own_purpose(exported):
    def under(manifest, prefix):
        return str(task_view(manifest, None, prefix).purpose)

    corrected = exported("t5", prefix="de: ", purpose="translation:en-de")
    assert under(corrected, None) == under(corrected, "de: ") == "translation from en to de"
    assert under(corrected, "") == under(corrected, "fix: ") == "other"
    assert under(corrected, "summarize: ") == "summarisation"
    assert under(exported("t5", purpose="translation:-fi"), "formal: ") == "translation to fi"


def test_calibration_scores_summaries_by_rouge(exported):
    assert default_metrics(exported("pegasus"), ["It rained."])[0] == "rouge"
    assert default_metrics(exported("t5"), ["summarize: A.", "summarize: B.", "C."])[0] == "rouge"
    assert default_metrics(exported("marian"), ["Summarize it."])[0] == "chrf"


@pytest.mark.parametrize("given", ["", "translate", "translation:en", "translation:en-german", "other:en-de"])
def test_a_wrong_purpose_is_refused(given):
    with pytest.raises(OptionError, match=f"purpose is '{given}'"):
        parse_purpose(given)


def test_a_correction_is_stored_for_its_task_alone_and_lasts(cli, tmp_path, sources):
    tasks = {"short": {"prefix": "cut: "}, "summarization": {"prefix": "summarize: "}}
    checkpoint = save_checkpoint(tmp_path / "t5", "t5", config={"task_specific_params": tasks}, max_length=6)
    bundle = tmp_path / "bundle"
    done = cli("export", checkpoint, "-o", bundle, "--task=short", "--purpose=translation:EN-deu")
    assert "purpose is translation from en to de" in done.stderr
    attach_drafter(bundle, checkpoint)
    calibrate_bundle(bundle, sources, options=CalibrationOptions(minutes=0.005, threads=1))
    assert "Purpose:    translation from en to de" in cli("info", bundle).stdout
    manifest = Bundle.open(bundle).manifest
    other = task_view(manifest, "summarization", None)
    assert other.purpose.kind == "summarisation"
    assert task_view(other, "short", None).purpose == manifest.purpose
    assert manifest.base_task.purpose.kind == "other"
