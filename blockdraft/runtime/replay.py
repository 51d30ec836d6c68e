"""Tokens a pass for a drafter, by replaying outputs that are known instead of running the verifier."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.backends import open_on_cpu
from blockdraft.engines.budget import ThreadBudget
from blockdraft.engines.rows import Source
from blockdraft.options import DecodingOptions
from blockdraft.runtime.drafting.acceptance import FULL_TREE
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.drafting.networks import network_drafter
from blockdraft.runtime.search.rules import RuleBook
from blockdraft.runtime.search.sequence import Sequence

Example = tuple[NDArray[np.int32], NDArray[np.int32], NDArray[Any] | None]  # source, target, encoder states


def replay(
    bundle: Bundle,
    batches: list[list[Example]],
    options: DecodingOptions,
    threads: int,
    match_keys: Mapping[int, int],
) -> float:
    """Replay the bundle's drafter, or else the copy drafter, with exact verification at a fixed block."""
    manifest, precision, tokens, passes = bundle.manifest, bundle.manifest.highest_precision, 0, 0
    drafter: Proposer = CopyDrafter(match_keys)
    if manifest.drafter is not None:
        engines = open_on_cpu(
            bundle, {"drafter": manifest.drafter.precisions[precision]}, precision, ThreadBudget(threads)
        )
        drafter = network_drafter(engines["drafter"], bundle)
    for batch in batches:
        examples = {_begin(example, manifest, options): example for example in batch}
        drafter.encode({seq: np.asarray(states, np.float32) for seq, (_, _, states) in examples.items()})
        targets = {seq: target.tolist() for seq, (_, target, _) in examples.items()}
        while live := [seq for seq, target in targets.items() if len(seq.tokens) < len(target)]:
            limits = [min(options.block_size or 1, seq.draft_room) for seq in live]
            drafts = drafter.draft(live, limits, [FULL_TREE] * len(live))
            for sequence, draft in zip(live, drafts, strict=True):
                rest = targets[sequence][len(sequence.tokens) :]
                sequence.tokens += rest[: sum(is_hit for _, is_hit in draft.judged(rest)) + 1]
            passes += len(live)
        for sequence in targets:
            tokens += sequence.generated
            drafter.remove(sequence)
    return tokens / passes


def _begin(example: Example, manifest: Manifest, options: DecodingOptions) -> Sequence:
    ids, target, _ = example
    rules = structs.replace(manifest.rules, start_token=int(target[0]))
    if (
        (languages := manifest.text.languages)
        and languages.target_slot == "forced_bos"
        and int(target[1]) in languages.tokens.values()
    ):
        rules = structs.replace(rules, forced_bos=int(target[1]))
    source = Source.of_ids(ids.tolist())
    return Sequence(source, RuleBook(rules, source.ids, manifest.model), options)
