"""Names of the graphs' inputs and outputs. `docs/architecture.md` gives their shapes."""

SOURCE_IDS = "source_ids"
SOURCE_LENGTHS = "source_lengths"
ENCODER_STATES = "encoder_states"

TOKENS = "tokens"
POSITIONS = "positions"
BANNED = "banned"
PENALISED = "penalised"
LOGITS = "logits"  # an output of probes alone
BEST_IDS = "best_ids"
BEST_SCORES = "best_scores"

# The verifier in INT8 on a CPU alone.
PACKED = "packed"
UNPACKED = "unpacked"

# Drafters alone.
VERIFIER_STATES = "verifier_states"
READS = "reads"
POINTER_KEYS = "cross_key.pointer"
BEST_CHANCES = "best_chances"


def cross_cache(layer: int) -> tuple[str, str]:
    return f"cross_key.{layer}", f"cross_value.{layer}"


def self_cache(layer: int) -> tuple[str, str]:
    return f"self_key.{layer}", f"self_value.{layer}"


def updated(name: str) -> str:
    """The output that must be bound to the same address as this self-attention input."""
    return f"{name}.updated"
