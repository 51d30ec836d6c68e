"""The prompts that a sentence with protected spans is decoded from, one after another until one works."""

from collections.abc import Iterator
from dataclasses import replace

from blockdraft.errors import InputError
from blockdraft.options import Options
from blockdraft.text.documents import Segment
from blockdraft.text.prompt import Prompt, Prompter
from blockdraft.text.sentences import unwrapped
from blockdraft.text.stand_ins import Masked
from blockdraft.text.tokenizer import Tokenizer

_BONUSES = (0.0, 2.0, 5.0)  # what each retry adds to the logit of a stand-in that is due
_BAN = -1e9


def attempts(
    instruction: str,
    segment: Segment,
    prompter: Prompter,
    tokenizer: Tokenizer,
    options: Options,
    *,
    guided: bool,
) -> Iterator[Prompt]:
    """Yield a prompt that leaves the search as it is, and then the retries, if the segment has spans.

    A retry changes the logits only if the search can be `guided`.
    """

    def build(text: str) -> Prompt:
        return prompter.build(instruction + (unwrapped(text) if options.split_sentences else text), options)

    if not segment.marks:
        yield build(segment.text)
        return
    masked = Masked(segment, tokenizer)
    yield replace(build(masked.text), masked=masked)
    # A number is mostly one token, which a bonus can reach.
    masked = Masked(segment, tokenizer, numbers=True)
    try:
        prompt = replace(build(masked.text), masked=masked)
    except InputError:  # These stand-ins have taken the source over its limit.
        return
    for bonus in _BONUSES if guided else [0.0]:
        yield replace(prompt, guide=_Guide(masked, tokenizer, options, bonus) if guided else None)


class _Guide:
    """Bans a stand-in that would repeat or break the nesting, and favours those that are due."""

    def __init__(self, masked: Masked, tokenizer: Tokenizer, options: Options, bonus: float) -> None:
        self._masked, self._bonus = masked, bonus
        self._tokenizer = tokenizer.variant(pretokenized=options.pretokenized)
        self._spellings: dict[str, list[list[int]]] = {}

    def __call__(self, history: list[int]) -> list[tuple[int, float]]:
        due, biases = self._masked.due(self._tokenizer.decode(history[1:])), dict[int, float]()
        for stand_in in self._masked.stand_ins:
            for ids in self._spelled(stand_in):
                written = max(
                    size for size in range(len(ids)) if ids[:size] == history[len(history) - size :]
                )
                if stand_in in due:
                    biases.setdefault(ids[written], self._bonus)
                elif written == len(ids) - 1:
                    biases[ids[-1]] = _BAN
        return list(biases.items())

    def _spelled(self, stand_in: str) -> list[list[int]]:
        """Return its ids with and without a space before it, less a first token that is only a space."""
        if stand_in not in self._spellings:
            encoded = (self._tokenizer.encode_target(space + stand_in) for space in ("", " "))
            spellings = (ids if self._tokenizer.decode(ids[:1]) else ids[1:] for ids in encoded)
            self._spellings[stand_in] = [ids for ids in spellings if ids]
        return self._spellings[stand_in]
