"""From a client's language codes to the fields that a bundle needs."""

import pytest
from msgspec.structs import replace

from blockdraft import Options
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Languages
from blockdraft.errors import OptionError
from blockdraft.export import export_bundle
from blockdraft.text.directions import Directions
from blockdraft.text.language_codes import closest
from tests.bundle.manifests import as_exported
from tests.tiny_fairseq import save_translator

NAMES = ("src", "tgt")
CODES = [
    "eng_Latn",
    "zho_Hans",
    "zho_Hant",
    "arb_Arab",
    "arb_Latn",
    "nob_Latn",
    "pt",
    "pt_br",
    "tl_XX",
    "<odd>",
]


@pytest.fixture
def directions(bundle):
    """Make the directions that the shared bundle would have, had it come from another checkpoint."""

    def make(family="marian", *, has_tasks=False, defaults=None, **facts):
        manifest = as_exported(Bundle.open(bundle), family, **facts).manifest
        manifest = replace(manifest, tasks=manifest.tasks if has_tasks else {})
        return Directions(Bundle(bundle, manifest), Options(**defaults or {}))

    return make


@pytest.mark.parametrize(
    ("wanted", "code"),
    {
        "EN-US": "eng_Latn",
        "en_XX": "eng_Latn",
        "ZH": "zho_Hans",
        "ZH-HANT": "zho_Hant",
        "zh-TW": "zho_Hant",
        "AR": "arb_Arab",
        "NO": "nob_Latn",
        "PT-BR": "pt_br",
        "PT-PT": "pt",
        "tgl_Latn": "tl_XX",
        "<odd>": "<odd>",
        "DA": None,
        "en-Cyrl": None,
        "": None,
    }.items(),
)
def test_a_code_finds_the_same_language_and_script(wanted, code):
    assert closest(wanted, CODES) == code


@pytest.mark.parametrize(
    "bundle_is",
    [
        {"name": "Helsinki-NLP/opus-mt-tc-big-en-es"},
        {"pair": ("eng", "spa")},
        {"family": "t5", "prefix": "translate English to Spanish: "},
        {"family": "bart", "prefix": "es: ", "purpose": "translation:en-es"},
    ],
)
def test_a_bundle_for_one_pair_accepts_that_alone(directions, bundle_is):
    choose = directions(**bundle_is).choose
    assert choose(None, "ES-419", NAMES) == choose("EN", "spa_Latn", NAMES) == ({}, "en", [])
    for pair, name in ((("EN", "DE"), "tgt"), (("DE", "ES"), "src")):
        with pytest.raises(OptionError, match=f"no `{name}` 'DE'"):
            choose(*pair, NAMES)


def test_a_fairseq_checkpoint_states_its_pair(tmp_path):
    directions = Directions(export_bundle(save_translator(tmp_path)[0], tmp_path / "bundle"), Options())
    assert directions.sources == ["en"]
    assert directions.targets == ["fr"]


def test_marians_groups_of_languages(directions):
    assert directions(name="opus-mt-mul-en").choose("JA", "EN-GB", NAMES) == ({}, "JA", [])
    several = directions(pair=("en", "mul"), languages=Languages({"fra": 3, "spa": 4}, "source"))
    assert several.choose(None, "FR", NAMES) == ({"target_lang": "fra"}, "en", [])


def test_a_language_that_is_assumed_or_not_recorded_gives_a_warning(directions):
    coded = Languages({"en": 3, "de": 4}, "forced_bos", default_source="en")
    chosen = directions("m2m_100", languages=coded).choose(None, "DE", NAMES)
    assert chosen.source == "en"
    assert "taken to be in en" in chosen.warnings[0]
    tuned = directions("m2m_100", languages=coded, defaults={"target_lang": "none"}).choose("EN", "DE", NAMES)
    assert tuned.fields == {"source_lang": "en"}
    assert "not checked" in tuned.warnings[0]
    assert "`tgt` was not checked" in directions().choose(None, "DE", NAMES).warnings[0]


def test_a_summariser_translates_only_through_another_task(directions):
    for summariser in (directions("bart", name="bart-large-cnn"), directions("t5", prefix="summarize: ")):
        with pytest.raises(OptionError, match="does not translate"):
            summariser.choose(None, "DE", NAMES)
    prefix = "translate English to German: "
    served = directions("t5", prefix=prefix, has_tasks=True, defaults={"task": "summarization"})
    assert served.choose(None, "DE", NAMES).fields == {"task": "translation_en_to_de"}
