"""Whisper's own `generate` in `transformers`, and ways to ask a `Generator` the same."""

import pytest
import torch
import transformers

from benchmarks.workload import shared_folder
from blockdraft.speech.submission import SpeechSubmission
from tests.tiny_whisper import RATE


def features(checkpoint, samples):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint)
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


def generated(exported, samples, model=None, **settings):
    """Return the ids of one window, without the prompt and the final EOS."""
    model = model or exported.model
    with torch.inference_mode():
        output = model.generate(
            input_features=features(exported.checkpoint, samples), force_unique_generate_call=True, **settings
        )
    ids, config = output[0].tolist(), model.generation_config
    prompt = 1 + 2 * config.is_multilingual + (not settings.get("return_timestamps"))
    ids = ids[ids.index(config.decoder_start_token_id) + prompt :]
    return ids[:-1] if ids[-1] == config.eos_token_id else ids


def with_timestamps(generator, sounds, options):
    """Decode windows together under Whisper's own rules alone. Return their finished requests."""
    whisper, options = generator.speech.whisper, generator.speech.checked(options)
    prefix = whisper.prefix(options.language, options, [], timestamps=True)
    requests = [
        whisper.text_request(whisper.source(each, raw=True), prefix, options, timestamps=True)
        for each in sounds
    ]
    tasks = [(each for each in [request]) for request in requests]
    list(SpeechSubmission(tasks, generator.runtime, len(tasks), live=False).chunks())
    assert [request.error for request in requests] == [None] * len(requests)
    return requests


def recording(name):
    if not (path := shared_folder() / "data/speech" / name).exists():
        pytest.skip("speech is not under $BLOCKDRAFT_DATA/data")
    return path
