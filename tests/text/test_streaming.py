"""Text for a growing list of ids."""

import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.export import export_bundle
from blockdraft.text.streaming import SpanSplitter, StreamDecoder
from tests.calls import submitted
from tests.tiny import CORPUS, save_checkpoint
from tests.tiny_fairseq import save_translator

AWKWARD = "n ' t 's 've n't . é€🙂 \" (a-b, it's 7:45!) "


@pytest.fixture(scope="module", params=["t5", "bart", "marian", "nllb", "fairseq"])
def generator(request, tiny, tmp_path_factory):
    if request.param != "fairseq":
        return tiny(request.param).generator
    verifier, _ = save_translator(folder := tmp_path_factory.mktemp("paper"))
    for path in folder.glob("dict.*.txt"):  # Moses spaces these by how many came before
        path.write_text("\n".join(['" 1', "`` 1", *path.read_text().splitlines()[2:]]) + "\n")
    return Generator(export_bundle(verifier, folder / "bundle"), threads=1)


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6))
@example(seed=462391)  # a quote between spaces, then a comma
@example(seed=172476)  # a quote that a hyphen joins to a word
@example(seed=135)  # the same at the window's edge
def test_a_window_gives_the_text_that_all_the_ids_give(generator, seed):
    rng = random.Random(seed)
    tokenizer, size = generator.tokenizer, generator.bundle.manifest.model.target_vocabulary
    awkward = [token for token in tokenizer.encode_target(AWKWARD) if token < size]
    ids = [rng.choice(awkward) if rng.random() < 0.3 else rng.randrange(size) for _ in range(120)]
    decoder, text, end = StreamDecoder(tokenizer), "", 0
    while end < len(ids):
        text += decoder.add(ids[end : (end := end + rng.randint(1, 4))])
        assert text.startswith(tokenizer.decode_stable(ids[:end]))
        assert tokenizer.decode(ids).startswith(text)
    assert len(text) > len(tokenizer.decode(ids)) / 2
    assert decoder.length == len(text)


def test_spans_follow_who_chose_each_token(tiny):
    tokenizer = tiny("bart").generator.tokenizer
    splitter, parts = SpanSplitter(tokenizer), [("The ferry", True), (" né 🙂", False), (" leaves", True)] * 9
    for text, drafted in parts:
        splitter.add(ids := tokenizer.encode(text), [drafted] * len(ids))
    spans = splitter.spans(whole := "".join(text for text, _ in parts))
    assert "".join(span.text for span in spans) == whole
    assert [span.text for span in spans if not span.drafted] == [" né 🙂"] * 9


def test_streaming_decodes_each_token_a_bounded_number_of_times(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "t5", "t5", suppress_tokens=[0, 1, 2])
    generator, decoded = Generator(export_bundle(checkpoint, tmp_path / "bundle"), threads=1), []
    join = generator.tokenizer._join
    generator.tokenizer._join = lambda ids: decoded.append(len(ids)) or join(ids)
    call, chunks = submitted(generator, CORPUS[:1], Options(drafter="none", max_new_tokens=800)), []
    # A reader that falls behind gets fewer, longer chunks, so the loop itself takes one before each pass.
    generator.runtime.loop.on_step = lambda rows: chunks.append(call.answers[0].next_chunk())
    with call:
        [(_, last)] = call.chunks()
    chunks = [*filter(None, chunks), last]
    assert len(chunks) > 400
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].result.text
    assert sum(decoded) < 40 * 800  # decoding all the ids for each chunk would take 400 times 800
