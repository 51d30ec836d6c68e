"""Drafters that know the answer, and get as much of it right as a test asks."""

from blockdraft.runtime.drafting.base import Proposer


def full_ids(result):
    """A result's ids as `transformers` gives them, with the final EOS."""
    assert result.error is None
    return result.token_ids + ([] if result.eos_token is None else [result.eos_token])


def accepted_tokens(results):
    """Drafted tokens in the outputs. A test of drafting proves nothing unless there are some."""
    return sum(sum(result.drafted) for result in results)


def tokens_per_pass(results):
    return sum(result.generated_tokens for result in results) / sum(
        result.verifier_passes for result in results
    )


class Scripted:
    """Drafts `script(sequence)`, however long or wrong that is."""

    def __init__(self, script):
        self.script = script
        self.batches = []

    def draft(self, batch, limits):
        self.batches.append([len(sequence.source_ids) for sequence in batch])
        return [self.script(sequence) for sequence in batch]


class Recorded(Proposer):
    """A built-in drafter that drafts chains, each kept as (source ids, tokens so far, drafted tokens).

    It sits out the steps at which `is_asked(sequence)` is false.
    """

    def __init__(self, drafter, is_asked=lambda sequence: True, estimate=None):
        self.drafter, self.is_asked, self.estimate = drafter, is_asked, estimate
        self.encode, self.remove = drafter.encode, drafter.remove
        self.drafts, self.confidences = [], []

    def draft(self, batch, limits, estimates):
        limits = [limit * self.is_asked(sequence) for sequence, limit in zip(batch, limits, strict=True)]
        drafts = self.drafter.draft(batch, limits, [self.estimate] * len(batch))
        for sequence, draft in zip(batch, drafts, strict=True) if any(limits) else ():
            self.drafts.append((sequence.source_ids, list(sequence.tokens), draft.tokens))
            self.confidences.append(draft.confidences)
        return drafts

    @property
    def proposed_tokens(self):
        return sum(len(draft) for _, _, draft in self.drafts)


def oracle(model, texts, answers, right=lambda row, generated: 1000):
    """Drafts each text's answer, with only the first `right(row, generated)` tokens correct."""
    rows = {tuple(model.tokenizer(text).input_ids): row for row, text in enumerate(texts)}

    def script(sequence):
        row = rows[tuple(sequence.source_ids)]
        rest, count = answers[row][sequence.generated :], right(row, sequence.generated)
        return rest[:count] + [5 if token != 5 else 6 for token in rest[count:]]

    return Scripted(script)
