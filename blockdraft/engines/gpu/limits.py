"""The largest sizes that a GPU backend must support. They size buffers and TensorRT profiles, once."""

from typing import Literal

from msgspec import Struct

from blockdraft.bundle.contract import MAX_CANDIDATES, MAX_NAMED
from blockdraft.bundle.formats import has_full_verifier
from blockdraft.bundle.manifest import Graphs, Manifest
from blockdraft.errors import OptionError

Role = Literal["verifier", "drafter"]

MIN_BLOCK_LIMIT = 15  # Adaptive drafts are this long.
_DEFAULT_BEAMS, _SPEECH_BEAMS = 4, 5


class Limits(Struct, frozen=True):
    max_batch_size: int
    max_source_tokens: int
    max_block_size: int
    max_new_tokens: int
    max_beams: int = 1  # This many fit the cache even if they share no token.

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        max_batch_size: int | None = None,
        max_source_tokens: int | None = None,
        max_block_size: int | None = None,
        max_new_tokens: int | None = None,
        max_beams: int | None = None,
    ) -> "Limits":
        """Lengths default to the model's own, and are capped at what it can use."""
        model, specials = manifest.model, len(manifest.text.before) + len(manifest.text.after)
        beams = max(manifest.search.num_beams, _SPEECH_BEAMS if manifest.speech else _DEFAULT_BEAMS)
        shortest = model.max_source_tokens if manifest.speech else specials + 1
        for name, value, minimum in (
            ("max_batch_size", max_batch_size, 1),
            ("max_source_tokens", max_source_tokens, shortest),
            ("max_block_size", max_block_size, MIN_BLOCK_LIMIT),
            ("max_new_tokens", max_new_tokens, 1),
            ("max_beams", max_beams, 1),
        ):
            if value is not None and value < minimum:
                raise OptionError.invalid(name, value, f"Give at least {minimum}")
        new_tokens = max_new_tokens or max(rules.max_new_tokens for rules in manifest.all_rules)
        return cls(
            max_batch_size or 8,
            min(max_source_tokens or model.max_source_tokens, model.max_source_tokens),
            max_block_size or 31,
            min(new_tokens, model.decoder_positions or new_tokens),
            max_beams or (beams if has_full_verifier(manifest) else 1),
        )

    def axes(self, manifest: Manifest, role: Role) -> dict[str, int]:
        """Return the largest size of each dynamic axis in one model's graphs."""
        drafter = manifest.drafter if role == "drafter" else None
        source, block, draft = self.max_source_tokens, self.max_block_size + 1, 1
        if drafter is not None:
            source = min(source, drafter.max_source_tokens or source)
            if drafter.kind in ("block", "fairseq"):  # masks follow the accepted tokens, or all the tokens
                draft = max(self.max_block_size, drafter.block_size or 0)
                block = draft + (block if drafter.kind == "block" else self.max_new_tokens)
        beams = self.max_beams if role == "verifier" else 1
        history = self.max_new_tokens + 1
        bans = max(
            sum(
                map(
                    len, (rules.eos_tokens, rules.suppressed, rules.suppressed_at_start, rules.banned_phrases)
                )
            )
            + history * bool(rules.no_repeat_ngram)
            + source * bool(rules.no_source_ngram)
            for rules in [*manifest.all_rules, manifest.base_task.rules]
        )
        capacity = self.max_new_tokens + block + (beams - 1) * (self.max_new_tokens + block // 2)
        return {
            "batch": self.max_batch_size,
            "source": source,
            "block": block,
            "draft": draft,
            "capacity": capacity,
            "window": capacity,
            "bans": max(bans, 1),
            "history": history,
            "candidates": min(MAX_CANDIDATES, manifest.model.target_vocabulary),
            "named": MAX_NAMED,
            "vocabulary": manifest.model.target_vocabulary,
        }


def models_of(manifest: Manifest, precision: str) -> dict[Role, Graphs]:
    models: dict[Role, Graphs] = {"verifier": manifest.precisions[precision]}
    if manifest.drafter is not None:
        models["drafter"] = manifest.drafter.precisions[precision]
    return models


def buckets(axis: str, largest: int) -> list[int]:
    """Return the sizes that an axis is padded to, so that few shapes occur."""
    size, growth = {"source": (32, 2), "block": (1, 4), "window": (64, 2)}[axis]
    sizes = []
    while size < largest:
        sizes.append(size)
        size *= growth
    return [*sizes, largest]
