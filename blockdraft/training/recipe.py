"""These sizes and rates were chosen on held-out text, for runs of minutes on a CPU."""

from dataclasses import dataclass

HEAD_SIZE = 32


@dataclass(frozen=True)
class Recipe:
    width: int = 128
    layers: int = 3
    expansion: int = 3  # The feed-forward layers are this many times as wide.
    shortlist_coverage: float = 0.997  # The shortlist covers this share of the target tokens.
    max_shortlist: int = 8192

    batch_tokens: int = 1024
    matrix_rate: float = 0.02  # Muon trains the matrices at this rate.
    table_rate: float = 0.01  # Adam trains embeddings, norms and biases at this rate.
    encoder_rate: float = 1e-4  # An own encoder is trained already, so Adam moves it slowly.
    weight_decay: float = 0.05
    dropout: float = 0.1
    warm_up: float = 0.03  # The rates rise over this share of the run.

    blocks_per_example: int = 2
    # The loss decays along a block, since a token counts only if all before it are right.
    position_decay: float = 0.9
    # This share of the wrong masks is revealed, at the start and at the end of the run.
    glancing: tuple[float, float] = (0.5, 0.3)
