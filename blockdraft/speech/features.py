"""Whisper's log-mel spectrogram."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from blockdraft.speech.audio import RATE, Samples

HOP = 160  # samples from one frame to the next
POSITION = 2 * HOP  # samples in a position of the source, and from one timestamp to the next

_FRAME = 400
_RANGE = 8  # Powers of ten below the window's peak, at which the spectrum is floored.


def log_mel(samples: Samples, positions: int, mel_bins: int, *, blank: bool = False) -> NDArray[np.float32]:
    """Return [positions, 2 * mel_bins] for a window, which is padded to that length.

    `transformers` pads with silence. With `blank`, the padding's features are 0, as in OpenAI's own decoding
    of recordings. Whisper is then much less apt to finish a sentence that the sound breaks off.
    """
    padded = np.pad(np.pad(samples, (0, positions * POSITION - len(samples))), _FRAME // 2, "reflect")
    heard = min(2 * positions, (len(samples) + _FRAME) // HOP)  # The later frames hold only padding.
    frames = sliding_window_view(padded, _FRAME)[::HOP][:heard]
    power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME + 1)[:-1].astype(np.float32))) ** 2
    mel = np.zeros((2 * positions, mel_bins), np.float32)
    # A filter covers a few frequencies. A matrix product would be slower, and wake BLAS's own threads.
    for index, (first, weights) in enumerate(_mel_filters(mel_bins)):
        mel[:heard, index] = np.einsum("tf,f->t", power[:, first : first + len(weights)], weights)
    logs = np.log10(np.maximum(mel, 1e-10))
    features: NDArray[np.float32] = (np.maximum(logs, logs.max() - _RANGE) + 4) / 4
    if blank:
        features[-(-len(samples) // HOP) :] = 0
    return features.reshape(positions, -1)


@cache
def _mel_filters(count: int) -> list[tuple[int, NDArray[np.float32]]]:
    """Return each triangle's first frequency and weights. Slaney's scale is linear to 1 kHz, or mel 15."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz, filters = np.fft.rfftfreq(_FRAME, 1 / RATE), []
    for low, middle, high in sliding_window_view(edges, 3):
        weights = np.interp(hertz, [low, middle, high], [0, 2 / (high - low), 0]).astype(np.float32)
        filters.append((int(np.argmax(weights > 0)), np.trim_zeros(weights)))
    return filters
