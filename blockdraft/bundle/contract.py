"""The contract between export and the runtime: the tensors of each graph, in the current bundle format.

Export declares its inputs from here, and the runtime checks every graph against it at load. A change to a
tensor's name, shape or meaning takes a new `FORMAT_VERSION`.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from blockdraft.bundle.manifest import Manifest

FORMAT_VERSION = 3

RERANKER_CONTEXT = 3  # The sequential head of a block drafter sees this many tokens.
MAX_CANDIDATES = 64  # Every backend can return this many for a token, which covers 16 beams and top-k 50.
MAX_NAMED = 16  # Every backend can return the logits of this many named tokens at each position.

SOURCE_IDS = "source_ids"
SOURCE_FEATURES = "source_features"  # [batch, source, 2 * mel bins]: speech has two frames a position
SOURCE_LENGTHS = "source_lengths"
ENCODER_STATES = "encoder_states"  # [batch, source, width]

TOKENS = "tokens"
CACHE_POSITIONS = "positions"  # each row's block is written to a run of cache slots that starts here
BEST_IDS = "best_ids"  # [batch, block, candidates]; from a drafter, [batch, draft, its own count]

# The verifier scores a tree. A token's ancestors lie in the cache in the order of their positions.
POSITION_IDS = "position_ids"
ATTENTION_MASK = "attention_mask"  # bool: the slots of a token and of its ancestors
# In the GPU's precisions the mask has these axes, and attention reads only the first `window` slots.
WINDOWED_MASK = ("batch", "block", "window")
BANNED = "banned"  # this list and the next are padded with the vocabulary's size
PENALISED = "penalised"  # A graph has this only if the checkpoint has a repetition penalty.
TOP_K = "top_k"  # only its length is read
NAMED_IDS = "named_ids"  # with none named, the log-sum-exp is skipped too
ALL_LOGITS = "all_logits"  # only its length is read: the vocabulary's, or 0 to skip LOGITS
BEST_SCORES = "best_scores"  # [batch, block, candidates]: logits after the rules, descending
NAMED_LOGITS = "named_logits"  # [batch, block, named], before the rules
LOG_SUM_EXP = "log_sum_exp"  # [batch, block, 1], before the rules
HIDDEN_STATES = "hidden_states"  # [batch, block, width], after the final norm
LOGITS = "logits"  # [batch, block, vocabulary], before the rules

# Only a model of speech has these two. The first is [batch, block, 4]: the start and stop of a range of
# tokens, and those of a range of timestamps. All other tokens are banned. So is the first range, if the
# timestamps together are likelier than its best token.
ALLOWED_RANGES = "allowed_ranges"
ALIGNMENT = "alignment"  # [batch, block, source]: the mean cross-attention of the heads that follow time

# A drafter's block is a chain, so its positions and its mask follow from CACHE_POSITIONS.
VERIFIER_STATES = "verifier_states"  # [batch, source, width], unless it has its own encoder
READS = "reads"  # the indices in the block to predict at, padded with the last
POINTER_KEYS = "cross_key.pointer"  # shaped like a cross-attention key
BEST_PROBS = "best_chances"  # shaped like its BEST_IDS

INPUT_AXES: dict[str, tuple[int | str, ...]] = {
    SOURCE_IDS: ("batch", "source"),
    SOURCE_LENGTHS: ("batch",),
    TOKENS: ("batch", "block"),
    CACHE_POSITIONS: ("batch",),
    POSITION_IDS: ("batch", "block"),
    ATTENTION_MASK: ("batch", "block", "capacity"),
    BANNED: ("batch", "block", "bans"),
    PENALISED: ("batch", "block", "history"),
    ALLOWED_RANGES: ("batch", "block", 4),
    TOP_K: ("candidates",),
    NAMED_IDS: ("batch", "block", "named"),
    ALL_LOGITS: ("vocabulary",),
    READS: ("batch", "draft"),
}


class Tensor(NamedTuple):
    """An input or output of a graph. A dynamic axis is given by its name."""

    shape: tuple[int | str, ...]
    dtype: str

    def sized(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(axes[size] if isinstance(size, str) else size for size in self.shape)

    @property
    def width(self) -> int:
        """Return the size of the last axis, which must be static."""
        return int(self.shape[-1])


def cross_cache(layer: int) -> tuple[str, str]:
    """Name a layer's keys [batch, heads, head_size, source] and values [batch, heads, source, head_size]."""
    return f"cross_key.{layer}", f"cross_value.{layer}"


def self_cache(layer: int) -> tuple[str, str]:
    """Name a layer's keys and values, which are both [batch, heads, capacity, head_size]."""
    return f"self_key.{layer}", f"self_value.{layer}"


def updated(name: str) -> str:
    """Name the output that must be bound to the same address as this self-attention input."""
    return f"{name}.updated"


class Signature(NamedTuple):
    inputs: set[str]
    outputs: set[str]
    optional: Collection[str] = ()  # inputs that the runtime supplies if the graph takes them

    def mismatch(self, inputs: Collection[str], outputs: Collection[str]) -> str | None:
        for problem, names in (
            ("has the unknown input", set(inputs).difference(self.inputs, self.optional)),
            ("lacks the input", self.inputs.difference(inputs)),
            ("lacks the output", self.outputs.difference(outputs)),
        ):
            if names:
                return f"{problem} {min(names)!r}"
        return None


def verifier_signatures(manifest: Manifest) -> tuple[Signature, Signature]:
    """Return the encoder's and the decoder's tensors. `formats.py` adapts them for an older bundle."""
    cross, own = _caches(manifest.model.decoder_layers)
    source = SOURCE_FEATURES if manifest.speech else SOURCE_IDS
    encoder = Signature({source, SOURCE_LENGTHS}, {ENCODER_STATES, *cross})
    inputs = {TOKENS, CACHE_POSITIONS, POSITION_IDS, ATTENTION_MASK, SOURCE_LENGTHS, *cross, *own}
    inputs |= {BANNED, TOP_K, NAMED_IDS, ALL_LOGITS}
    if manifest.graph_rules.repetition_penalty != 1:
        inputs.add(PENALISED)
    outputs = {BEST_IDS, BEST_SCORES, NAMED_LOGITS, LOG_SUM_EXP, HIDDEN_STATES, LOGITS, *map(updated, own)}
    if manifest.speech:
        inputs.add(ALLOWED_RANGES)
        outputs.add(ALIGNMENT)
    return encoder, Signature(inputs, outputs)


def drafter_signatures(kind: str, layers: int) -> tuple[Signature, Signature]:
    cross, own = _caches(layers)
    inputs, outputs = {TOKENS, READS, SOURCE_LENGTHS}, {BEST_IDS, BEST_PROBS}
    encoder = Signature(set(), cross, {SOURCE_IDS, SOURCE_FEATURES, SOURCE_LENGTHS, VERIFIER_STATES})
    if kind == "fairseq":  # no self-attention cache
        return encoder, Signature(inputs | cross, outputs, {SOURCE_IDS})
    if kind != "sibling":
        encoder = Signature({SOURCE_IDS}, {POINTER_KEYS, *cross}, {SOURCE_LENGTHS, VERIFIER_STATES})
        inputs |= {SOURCE_IDS, POINTER_KEYS}
    return encoder, Signature({CACHE_POSITIONS, *inputs, *cross, *own}, {*outputs, *map(updated, own)})


def _caches(layers: int) -> list[set[str]]:
    return [{name for layer in range(layers) for name in cache(layer)} for cache in (cross_cache, self_cache)]
