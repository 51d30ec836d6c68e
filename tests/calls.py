"""Putting chosen requests into one batch, and holding the loop at a chosen pass."""

import threading
from contextlib import contextmanager

from blockdraft.submission import Submission


def submitted(generator, texts, options=None, *, streamed=False):
    """One call, which is decoded within a `with`. `options` may be a list with an entry for each text."""
    own = options if isinstance(options, list) else [options] * len(texts)
    answers = [
        generator.tasks.from_text(text, generator.tasks.checked(each))
        for text, each in zip(texts, own, strict=True)
    ]
    return Submission(answers, generator.runtime, streamed=streamed)


def results_of(submission):
    """Wait for the results, and check that each answer's chunks join to its text."""
    chunks = [[] for _ in submission.answers]
    for index, chunk in submission.chunks():
        chunks[index].append(chunk)
    for own in chunks:
        assert own[-1].result.error or "".join(chunk.text for chunk in own) == own[-1].result.text
    return [own[-1].result for own in chunks]


def together(generator, texts, options):
    """Stream texts with different options in one batch. Return the results and the rows of the first pass."""
    with at_pass(generator, 0) as (sizes, _, _), submitted(generator, texts, options, streamed=True) as call:
        return results_of(call), sizes[0]


@contextmanager
def at_pass(generator, number):
    """Yield the rows of each pass, an event for when pass `number` is about to run, and one that lets it."""
    loop, sizes, arrived, go_on = generator.runtime.loop, [], threading.Event(), threading.Event()

    def on_step(rows):
        sizes.append(rows)
        if len(sizes) == number:
            arrived.set()
            assert go_on.wait(60)

    previous, loop.on_step = loop.on_step, on_step
    try:
        yield sizes, arrived, go_on
    finally:
        loop.on_step = previous
        go_on.set()
