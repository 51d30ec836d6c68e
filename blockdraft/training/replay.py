"""Tokens a pass for any drafter, by replaying outputs that are known instead of running the verifier."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from blockdraft.bundle.manifest import Manifest
from blockdraft.runtime.drafting.base import Drafter
from blockdraft.runtime.options import Options
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.runtime.text.prompt import Prompt
from blockdraft.training.corpus import Example, by_length

_BATCH_TOKENS = 512


def replay(drafter: Drafter, examples: list[Example], manifest: Manifest, options: Options) -> float:
    """With exact verification at `options.block_size`, counting EOS."""
    options, passes = replace(options, beta=1), 0
    for batch in by_length(examples, _BATCH_TOKENS):
        targets = {_begin(example, drafter, manifest, options): example.target.tolist() for example in batch}
        while live := [seq for seq, target in targets.items() if len(seq.tokens) < len(target)]:
            limits = [min(options.block_size or 1, seq.draft_room) for seq in live]
            for sequence, draft in zip(live, drafter.draft(live, limits), strict=True):
                rest = targets[sequence][len(sequence.tokens) :]
                pairs = enumerate(zip(draft, rest, strict=False))
                accepted = next((at for at, (ours, theirs) in pairs if ours != theirs), len(draft))
                sequence.tokens += rest[: accepted + 1]
            passes += len(live)
    return sum(len(example.target) - 1 for example in examples) / passes


def _begin(example: Example, drafter: Drafter, manifest: Manifest, options: Options) -> Sequence:
    assert example.states is not None
    start, first = example.target[:2].tolist()
    rules = structs.replace(manifest.rules, start_token=start)
    if (languages := manifest.text.languages) and languages.target_slot == "forced_bos":
        rules = structs.replace(rules, forced_bos=first)
    sequence = Sequence(Prompt(example.source.tolist(), rules, []), options, [drafter], manifest.model)
    sequence.encoder_states = example.states.astype(np.float32)
    return sequence
