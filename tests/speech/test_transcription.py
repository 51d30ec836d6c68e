"""Long recordings, with a scripted Whisper that hears each tone as a word, and with the tiny one's engine."""

import asyncio
import gc
import math
import weakref
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Options
from blockdraft.speech.whisper import Attempt, Opening, Whisper
from blockdraft.speech.window_decoder import WindowDecoder
from blockdraft.speech.words import TimedWord, split_words, token_starts
from tests.servers import eventually
from tests.tiny_whisper import RATE, sound

POSITION = 320
LETTERS = "abcdefghijklmnopqrstuvwxyz"
SURE = Opening("en", 0.99, 0.0)


def spoken(words):
    """Each word is a letter, its positions of tone and those of the pause after it."""
    pieces = [
        np.pad(
            0.3
            * np.sin(2 * np.pi * (1000 + 50 * LETTERS.index(letter)) * np.arange(length * POSITION) / RATE),
            (0, pause * POSITION),
        )
        for letter, length, pause in words
    ]
    return np.concatenate(pieces).astype(np.float32)


def heard(samples):
    """Return each letter with its start and end. A tone that a window cuts is heard on both sides."""
    frames = samples[: len(samples) // POSITION * POSITION].reshape(-1, POSITION)
    edges = np.flatnonzero(np.diff(np.pad(frames.std(1) > 0.1, 1).astype(int)))
    return [
        (LETTERS[np.abs(np.fft.rfft(frames[start])).argmax() - 20], start, end)
        for start, end in edges.reshape(-1, 2)
    ]


@pytest.fixture(scope="module")
def generator(tiny):
    return tiny("whisper").generator


@pytest.fixture(scope="module")
def transcribe(generator):
    """`transcribe(samples, script)` takes each attempt from `script(words heard, options, context)`.

    That returns segments as (start, text, end), and then perhaps a log-probability.
    """
    whisper, start = generator.speech.whisper, WindowDecoder.__init__

    def run(samples, script, opening=lambda words: SURE, **options):
        def remember(window, whisper, samples, *rest):
            start(window, whisper, samples, *rest)
            window.words = heard(samples)

        def open_window(window):
            yield from ()
            return opening(window.words)

        def attempt(window, language, options, before, *, timestamps):
            yield from ()
            segments, *logprob = script(window.words, options, whisper.text(before))
            ids, first = [], whisper.speech.first_timestamp
            for opens, text, closes in segments:
                ids += [
                    first + opens,
                    *whisper.tokenizer.encode(text),
                    *([] if closes is None else [first + closes]),
                ]
            logprobs = (logprob or [-0.1]) * len(ids)
            return Attempt(
                ids,
                [False] * len(ids),
                whisper.text(ids),
                (logprob or [-0.1])[0],
                logprobs,
                False,
                options.temperature,
            )

        def timed_words(window, language, parts, positions):
            yield from ()
            starts = [
                at for at, token in enumerate(parts[0]) if whisper.tokenizer.piece(token, None)[:1] == " "
            ]
            return [
                [
                    TimedWord(letter, at, *times)
                    for at, (letter, *times) in zip(starts, window.words, strict=False)
                ]
            ]

        methods = {
            "__init__": remember,
            "opening": open_window,
            "_attempt": attempt,
            "timed_words": timed_words,
        }
        with pytest.MonkeyPatch.context() as patch:
            for name, method in methods.items():
                patch.setattr(WindowDecoder, name, method)
            return generator.transcribe(samples, Options(**options))[0]

    return run


def faithful(words, options, context):
    return ([(start, f" {letter}", end) for letter, start, end in words],)


def stops_early(words, options, context):
    """It opens its last segment and leaves it, and its timestamps are a little late."""
    segments = [(start, f" {letter}", end + 2) for letter, start, end in words]
    return (segments if len(segments) < 2 else [*segments[:-1], (segments[-1][0], "", None)],)


def untimed(words, options, context):
    return ([(0, "".join(f" {letter}" for letter, _, _ in words), None)],)


@pytest.mark.parametrize("script", [faithful, untimed])
@given(
    st.lists(
        st.tuples(st.sampled_from(LETTERS), st.integers(3, 20), st.sampled_from([6, 10, 40, 300])),
        min_size=1,
        max_size=25,
    )
)
def test_no_word_is_lost_or_doubled_at_an_edge(transcribe, script, words):
    result = transcribe(samples := spoken(words), script)
    assert result.text.split() == [letter for letter, _, _ in words]
    assert result.duration == len(samples) / RATE
    assert all(one.start < one.end <= other.start for one, other in pairwise(result.segments))
    if script is faithful:
        times = [(start / 50, end / 50) for _, start, end in heard(samples)]
        np.testing.assert_allclose([(each.start, each.end) for each in result.segments], times, atol=0.021)


def test_what_the_model_leaves_unfinished_is_decoded_next(transcribe):
    words = [(letter, 42, 6) for letter in LETTERS[:9]]
    assert transcribe(spoken(words), stops_early).text.split() == list(LETTERS[:9])


def test_a_model_that_keeps_stopping_at_once_does_not_stall_the_recording(transcribe):
    result = transcribe(spoken([("a", 3, 1)] * 100), lambda words, *_: ([(0, " a", 3)],))
    assert len(result.segments) < 15
    assert (result.duration, set(result.warning_kinds)) == (8, {"unsure"})


def test_a_window_follows_the_prompt_and_the_text_before_it(transcribe):
    contexts = []

    def script(words, options, context):
        contexts.append(context)
        return faithful(words, options, context)

    transcribe(spoken([("a", 70, 10), ("b", 70, 10), ("c", 70, 10)]), script, prompt="Ferry")
    assert contexts == ["Ferry", "Ferry a", "Ferry b"]


@pytest.mark.parametrize("fault", [([(0, " no more" * 12, 50)], -0.1), ([(0, " x y z", 50)], -2.0)])
def test_a_loop_or_an_unlikely_window_is_decoded_again(transcribe, fault):
    samples = spoken([("a", 40, 10)])
    result = transcribe(samples, lambda *given: faithful(*given) if given[1].temperature else fault)
    assert (result.text, result.segments[0].temperature, result.warnings) == ("a", 0.2, [])


def test_if_no_attempt_is_sound_the_best_stands_with_a_warning(transcribe):
    samples = spoken([("a", 40, 10)])

    def unlikely(words, options, context):
        return [(0, f" at {options.temperature}", 50)], -2 - abs(options.temperature - 0.5)

    def looping(words, options, context):
        return ([(0, " no more" * int(12 + 10 * options.temperature), 50)],)

    for script, text in (unlikely, "at 0.5"), (looping, ""):
        result = transcribe(samples, script)
        assert (result.text, result.warning_kinds, result.error) == (text, ["unsure"], None)
    assert "unsure" in transcribe(samples, unlikely, strict=True).error


def test_a_speaker_may_repeat_a_phrase(transcribe):
    result = transcribe(spoken([("a", 40, 10)]), lambda *_: ([(0, " no more" * 12, 50)],))
    assert (result.text.count("no more"), result.warnings) == (12, [])


def test_silence_and_what_is_not_speech_give_no_text(transcribe):
    def never(*given):
        raise AssertionError

    result = transcribe(np.zeros(9 * RATE), never, opening=never)
    assert (result.text, result.segments, result.language, result.duration) == ("", [], None, 9)
    assert (
        transcribe(spoken([("a", 300, 0)]), never, opening=lambda words: Opening("en", 0.01, 0.98)).text == ""
    )


def test_the_language_is_the_first_that_is_spoken_unless_it_is_given(transcribe):
    samples = spoken([("a", 70, 10), ("b", 70, 10), ("c", 70, 10)])
    openings = {"a": Opening("zh", 0.001, 0.99), "b": Opening("de", 0.9, 0), "c": Opening("es", 0.6, 0)}
    for given_language, expected in (None, "de"), ("es", "es"):
        result = transcribe(samples, faithful, lambda words: openings[words[0][0]], language=given_language)
        assert (result.text, result.language) == ("b c", expected)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(0, 99))
def test_tokens_start_where_their_attention_does(lengths, seed):
    attention = np.repeat(np.eye(len(lengths), dtype="f"), lengths, axis=1)
    attention += np.random.default_rng(seed).uniform(0, 0.3, attention.shape).astype("f")
    assert token_starts(attention) == [0, *np.cumsum(lengths)[:-1]]


@pytest.mark.parametrize(
    ("text", "language", "words"),
    [
        (' Well, "the café" - it\'s 7:45.', "en", ["Well,", '"the', 'café"', "- it's", "7:45."]),
        ("你好，世界", "zh", ["你", "好，", "世", "界"]),  # noqa: RUF001
        (" ...", "en", ["..."]),
    ],
)
def test_words_keep_their_punctuation_and_whole_characters(generator, text, language, words):
    found = split_words(generator.tokenizer.encode(text), generator.tokenizer, language)
    assert [word for word, _, _ in found] == words


@pytest.fixture
def confident(monkeypatch):
    monkeypatch.setattr("blockdraft.speech.checks.opens_as_speech", lambda opening: True)


@pytest.mark.usefixtures("confident")
def test_the_same_sound_gives_the_same_result_however_it_is_decoded(backend, tiny):
    generator, sounds = tiny("whisper").generator, [sound(4.5), np.zeros(0), sound(1, 1)]

    def rows(results):
        return [
            (each.error, each.token_ids, [segment.to_row() for segment in each.segments]) for each in results
        ]

    alone = generator.transcribe(sounds, Options(word_timestamps=True, drafter="none", batch_size=1))
    assert [bool(result.text) for result in alone] == [True, False, True]
    assert any(segment.temperature for segment in alone[0].segments)
    assert rows(asyncio.run(generator.atranscribe(sounds, Options(word_timestamps=True)))) == rows(alone)
    times = [time for segment in alone[0].segments for word in segment.words for time in word[:2]]
    assert times == sorted(times)
    assert 2 < times[-1] <= 4.5


@pytest.mark.usefixtures("confident")
def test_chunks_join_to_the_result_and_no_window_outlives_its_turn(generator, monkeypatch):
    made, source = [], Whisper.source

    def watched(whisper, samples, **padding):
        made.append(weakref.ref((own := source(whisper, samples, **padding)).features))
        return own

    monkeypatch.setattr(Whisper, "source", watched)
    chunks = []
    for _, chunk in generator.transcribe_iter(sound(7), live=True):
        chunks.append(chunk)
        if not chunk.tentative:
            gc.collect()
            assert not any(reference() is not None for reference in made[:-1])
    result = chunks[-1].result
    assert "".join(chunk.text for chunk in chunks) == result.text != ""
    assert [segment for chunk in chunks for segment in chunk.segments] == result.segments
    assert len(made) > 3
    assert any(chunk.tentative for chunk in chunks)
    assert [chunk.seconds for chunk in chunks] == sorted(chunk.seconds for chunk in chunks)
    assert math.isclose(chunks[-1].seconds, 7)


@pytest.mark.usefixtures("confident")
def test_a_window_is_encoded_once_and_a_caller_who_leaves_frees_its_rows(generator, monkeypatch):
    verifier, counts = generator.runtime.loop.verifier, []
    encode = verifier._encode
    monkeypatch.setattr(verifier, "_encode", lambda rows: counts.append(len(rows)) or encode(rows))
    generator.transcribe(sound(1), Options(word_timestamps=True))
    assert len(counts) > 2
    assert sum(counts) == 1
    chunks = generator.transcribe_iter([sound(60)] * 3, live=True)
    next(chunks)
    chunks.close()
    eventually(lambda: not generator.runtime.loop._scheduler.requests)
