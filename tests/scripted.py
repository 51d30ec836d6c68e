"""A translator that writes what a test tells it to. The tokenizer, the loop and the engine are real."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from msgspec.structs import replace as with_rules

from blockdraft.text.candidates import Candidate
from blockdraft.text.context import Context


@contextmanager
def scripted(script, confidence=lambda output: -0.2):
    """Within this, a model answers each source with `script(source)`. Yield the sources that it has read.

    The script's text is forced, so its log-probabilities mean nothing, and `confidence` stands in for them.
    """
    sources, attempt = [], Context.attempt

    def forced(context, prompt):
        sources.append(source := context.tokenizer.decode(prompt.source_ids))
        rules, ids = context.prompter.targets.whole(script(source), prompt.rules, context.options)
        ids = ids[: prompt.rules.max_new_tokens]
        own = replace(prompt, rules=with_rules(rules, max_new_tokens=len(ids)), target_prefix=ids, guide=None)
        return attempt(context, own)._replace(prompt=prompt)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Context, "attempt", forced)
        patch.setattr(Candidate, "confidence", property(lambda candidate: confidence(candidate.text)))
        yield sources


def from_table(plain, quoted=None):
    """Return a script that looks a source up, and that translates a quotation by the second table."""

    def script(source):
        if source.endswith('"') and ': "' in source:
            inner = source.partition(': "')[2][:-1]
            return f'Er sagte: "{(plain | (quoted or {}))[inner]}"'
        return plain[source]

    return script
