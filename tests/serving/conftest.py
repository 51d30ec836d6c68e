"""Four small models with different purposes, and different outputs, and a Whisper."""

import pytest

from blockdraft import Generator, Options
from blockdraft.export import export_bundle
from tests.tiny import CORPUS, save_checkpoint

PURPOSES = {
    "en-de": "translation:en-de",
    "de-en": "translation:de-en",
    "fr-en": "translation:fr-en",
    "summariser": "summarisation",
}
RAW, TEXT = Options(raw=True), CORPUS[0]


@pytest.fixture(scope="module")
def bundles(shared):
    def make(folder):
        for seed, (name, purpose) in enumerate(PURPOSES.items()):
            checkpoint = save_checkpoint(folder / f"{name}-checkpoint", "t5", seed=seed, max_length=14)
            export_bundle(checkpoint, folder / name, purpose=purpose)

    return {name: shared(make, "several") / name for name in PURPOSES}


@pytest.fixture(scope="module")
def whisper(tiny):
    """A random Whisper is sure of no language, so it is told that any sound is speech."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blockdraft.speech.checks.opens_as_speech", lambda opening: True)
        yield tiny("whisper").bundle


@pytest.fixture(scope="module")
def alone(bundles):
    """`alone(name, text)` is what that model gives by itself."""
    generators = {name: Generator.load(bundle, threads=1) for name, bundle in bundles.items()}
    assert len({generator.generate(TEXT, RAW)[0].text for generator in generators.values()}) == len(bundles)
    return lambda name, text=TEXT: generators[name].generate(text, RAW)[0].text
