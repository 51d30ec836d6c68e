"""A random Whisper is unsure of the language, so transcription would take all that it hears for noise."""

import pytest

from blockdraft.speech.whisper import Whisper


@pytest.fixture(scope="module", autouse=True)
def hears_speech():
    """In a module that imports this, every window opens as speech."""
    opening = Whisper.opening

    def confident(whisper, request):
        return opening(whisper, request)._replace(language_prob=1.0, no_speech_prob=0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Whisper, "opening", confident)
        yield
