"""Sizes and rates. They were chosen on held-out text, for minutes on a CPU."""

from dataclasses import dataclass

HEAD_SIZE = 32


@dataclass(frozen=True)
class Recipe:
    width: int = 128
    layers: int = 3
    expansion: int = 3  # of the width, in the feed-forward layers
    shortlist_coverage: float = 0.997  # of the target tokens
    max_shortlist: int = 8192

    batch_tokens: int = 1024
    matrix_rate: float = 0.02  # Muon
    table_rate: float = 0.01  # Adam: embeddings, norms and biases
    encoder_rate: float = 1e-4  # Adam: an encoder that is trained already
    weight_decay: float = 0.05
    dropout: float = 0.1
    warm_up: float = 0.03  # of the run

    blocks_per_example: int = 2
    position_decay: float = 0.9  # of the loss along a block: a token counts only if all before it are right
    glancing: tuple[float, float] = (0.5, 0.3)  # the share of wrong masks that is revealed, first and last
