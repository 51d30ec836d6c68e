"""Looking at a document as a model does, and writing other words into it."""

from functools import partial

from blockdraft.text.documents import Segment, read_document
from blockdraft.text.sentences import split_sentences


def _parts(text, reader):
    return read_document(text, protect=True, split=partial(split_sentences, language="en"), reader=reader)


def _around_spans(segment):
    edges = [0, *(at for mark in segment.marks for at in (mark.start, mark.end)), len(segment.text)]
    return list(zip(edges[::2], edges[1::2], strict=True))


def read_by_model(text, reader):
    """Return each sentence, with § for a protected span."""
    segments = [part for part in _parts(text, reader) if isinstance(part, Segment)]
    return ["§".join(each.text[start:end] for start, end in _around_spans(each)) for each in segments]


def rewritten(text, reader, words):
    """Put `words` in place of each sentence's first run of words. With None, join the parts as they are."""
    written = []
    for part in _parts(text, reader):
        if isinstance(part, str) or words is None:
            written.append(part if isinstance(part, str) else part.source())
            continue
        start, end = next((start, end) for start, end in _around_spans(part) if start < end)
        written += [part.source(0, start), reader.escape(words), part.source(end)]
    return "".join(written)
