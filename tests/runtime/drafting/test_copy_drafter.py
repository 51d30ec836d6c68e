import pytest

from blockdraft import Options
from blockdraft.bundle.manifest import Model, Rules
from blockdraft.engines.rows import Source
from blockdraft.runtime.drafting.copy import CopyDrafter
from blockdraft.runtime.search.rules import RuleBook
from blockdraft.runtime.search.sequence import Sequence
from blockdraft.text.match_keys import MatchKeys

MODEL = Model("bart", 1, 1, 1, 1, 1, 999, 999, 999, None, 1, "")


class Words:
    """A tokenizer with a token for each word."""

    def __init__(self):
        self.words = ["<start>"]

    def encode(self, text):
        self.words += [word for word in dict.fromkeys(text.split()) if word not in self.words]
        return [self.words.index(word) for word in text.split()]

    def variant(self, pretokenized):
        return self

    def decode(self, ids):
        return " ".join(self.words[token] for token in ids)


def propose(words, source, output, block_size=None, limit=99, forced_bos=None):
    rules = Rules(start_token=0, eos_tokens=(), max_new_tokens=99, forced_bos=forced_bos)
    ids = words.encode(source)
    sequence = Sequence(Source.of_ids(ids), RuleBook(rules, ids, MODEL), Options(block_size=block_size))
    sequence.tokens += words.encode(output)
    return CopyDrafter(MatchKeys(words)).draft([sequence], [block_size or limit], [None])[0]


def draft(*arguments, **settings):
    words = Words()
    return words.decode(propose(words, *arguments, **settings).tokens)


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("a cat ran and the cat sat down", "see the cat", "sat down"),  # the longest match
        ("x cat ran , y cat sat down", "cat", "ran ,"),  # the earliest of equals
        ("x cat ran , my old grey cat sat down", "my cat", "sat down"),  # the one with shared context
        ("so the cat sat", "The", "cat sat"),
        ("the cat sat", "dog", ""),
        ("the cat sat", "sat", ""),
        ("the cat sat", "", ""),
    ],
)
def test_it_continues_the_best_match(source, output, expected):
    assert draft(source, output, block_size=2) == expected


def test_it_is_more_confident_after_a_longer_match_and_keeps_to_the_limit():
    words = [f"w{index}" for index in range(60)]
    firsts = [
        propose(Words(), " ".join(words), " ".join(words[:length])).confidences[0] for length in (1, 2, 3, 30)
    ]
    assert firsts == sorted(set(firsts))
    assert draft(" ".join(words), "w0 w1 w2", limit=2) == "w3 w4"


def test_it_drafts_a_forced_token():
    assert draft("bos the cat", "", forced_bos=1) == "bos"
