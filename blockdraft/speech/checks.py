"""Judging a window and its text. Whisper writes something for any sound, and it sometimes loops.

The thresholds were set on telephone prompts in five languages, synthetic noise and music.
"""

import math
from dataclasses import replace
from itertools import filterfalse
from statistics import fmean

from blockdraft.speech.pauses import Loudness
from blockdraft.speech.whisper import Attempt, Opening

TRIAL_TOKENS = 64

_NO_SPEECH, _SPEECH = 0.02, 0.5  # Between these probabilities of a language, a trial decides.
_FEW_TOKENS = 30  # Invented text has no more different tokens than this, and half a minute of speech has.
_MIN_EVIDENCE = -4.2
_MIN_LOGPROB = -1.0
_LIKELY_SILENCE = 0.6
_RUN = 10  # Text is a loop if most of its runs of this many characters have occurred before.
_SWITCHING_PROB, _SWITCHING_POSITIONS = 0.8, 250


def opens_as_speech(opening: Opening) -> bool | None:
    """Return None in doubt. The probability of no speech is not enough, since quiet speech raises it too."""
    if opening.language_prob < _NO_SPEECH and opening.no_speech_prob > _LIKELY_SILENCE:
        return False
    return opening.language_prob >= _SPEECH or None


def reads_as_speech(opening: Opening, trial: Attempt) -> bool:
    """Invented text is a stock phrase or a loop. The model is unsure of its first token, if of no other."""
    if not (logprobs := trial.text_logprobs):
        return False
    if len(set(trial.ids)) > _FEW_TOKENS:
        return opening.no_speech_prob < _LIKELY_SILENCE or trial.avg_logprob >= _MIN_LOGPROB
    evidence = math.log(max(opening.language_prob, _NO_SPEECH)) + logprobs[0] + fmean(logprobs)
    return evidence >= _MIN_EVIDENCE and not _is_loop(trial)


def is_sure_of(opening: Opening, loudness: Loudness) -> bool:
    """Return whether a later window's language may replace that of the windows before it."""
    return opening.language_prob > _SWITCHING_PROB and len(loudness.loud) > _SWITCHING_POSITIONS


def is_sound(attempt: Attempt, earlier: list[Attempt]) -> bool:
    """People repeat themselves too, so a loop stands if it ends by itself and two searches agree on it."""
    if attempt.avg_logprob < _MIN_LOGPROB and len(attempt.text_logprobs) > 3:
        return False
    is_confirmed = not attempt.is_cut_short and any(each.text == attempt.text for each in earlier)
    return is_confirmed or not _is_loop(attempt)


def least_bad(attempts: list[Attempt]) -> Attempt:
    """Return the likeliest that is no loop. If all are loops, the window has no text."""
    empty = replace(attempts[0], ids=[], drafted=[], text="", is_cut_short=False)
    return max(filterfalse(_is_loop, attempts), key=lambda attempt: attempt.avg_logprob, default=empty)


def _is_loop(attempt: Attempt) -> bool:
    """Unlike zlib's ratio, this treats all scripts alike, however many bytes their letters take."""
    runs = [attempt.text[start : start + _RUN] for start in range(len(attempt.text) - _RUN + 1)]
    return 2 * len(set(runs)) < len(runs)
