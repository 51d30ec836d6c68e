"""Tokens a pass for a drafter, by replaying outputs that are known instead of running the verifier."""

from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Manifest
from blockdraft.engines.backends import Backend, open_on_cpu
from blockdraft.options import Options
from blockdraft.runtime.drafting.acceptance import FULL_TREE
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.loading import load_drafter
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.loading import load_tokenizer
from blockdraft.text.prompt import Prompt

Example = tuple[NDArray[np.int32], NDArray[np.int32], NDArray[Any] | None]  # source, target, encoder states


def replay(bundle: Bundle, batches: list[list[Example]], options: Options, threads: int) -> float:
    """For the bundle's drafter, or else the copy drafter: exact verification at `options.block_size`."""
    manifest, precision, tokens, passes = bundle.manifest, bundle.manifest.highest_precision, 0, 0
    if manifest.drafter is None:
        drafter: Proposer = CopyDrafter(load_tokenizer(bundle))
    else:
        engines = open_on_cpu(bundle, {"drafter": manifest.drafter.precisions[precision]}, threads)
        drafter = load_drafter(bundle, Backend("cpu", precision, engines))
    for batch in batches:
        targets = {_begin(example, manifest, options): example[1].tolist() for example in batch}
        while live := [seq for seq, target in targets.items() if len(seq.tokens) < len(target)]:
            limits = [min(options.block_size or 1, seq.draft_room) for seq in live]
            drafts = drafter.propose(live, limits, [FULL_TREE] * len(live))
            for sequence, draft in zip(live, drafts, strict=True):
                rest = targets[sequence][len(sequence.tokens) :]
                sequence.tokens += rest[: sum(is_hit for _, is_hit in draft.judged(rest)) + 1]
            passes += len(live)
        tokens += sum(sequence.generated for sequence in targets)
    return tokens / passes


def _begin(example: Example, manifest: Manifest, options: Options) -> Sequence:
    source, target, states = example
    rules = structs.replace(manifest.rules, start_token=int(target[0]))
    if (
        (languages := manifest.text.languages)
        and languages.target_slot == "forced_bos"
        and int(target[1]) in languages.tokens.values()
    ):
        rules = structs.replace(rules, forced_bos=int(target[1]))
    sequence = Sequence(Prompt(source.tolist(), rules, []), options, manifest.model)
    sequence.encoder_states = np.asarray(states, np.float32)
    return sequence
