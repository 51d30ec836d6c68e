"""Work on users' text grows no faster than the text, in our code and in the libraries that it calls."""

import asyncio
import io
import time
from contextlib import suppress
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.bundle.manifest import Purpose
from blockdraft.errors import InputError
from blockdraft.export import export_bundle
from blockdraft.files.json_rows import extended
from blockdraft.files.lines import Line
from blockdraft.files.reader import normalise_nfc
from blockdraft.files.table import Table
from blockdraft.serving.body import read_body
from blockdraft.serving.settings import Settings
from blockdraft.text.amounts import lost_amounts
from blockdraft.text.checks import Sample, find_fault
from blockdraft.text.documents import Markup, Reader, Segment, read_document
from blockdraft.text.sentences import split_sentences
from blockdraft.text.stand_ins import Masked
from tests.tiny_fairseq import save_translator

GERMAN = Purpose("translation", "en", "de")
GROWTH = 16
UNIT = st.lists(
    st.sampled_from([*"aA1 .!\"'«`(,-<>\n\xa0🙂", "\u0301", "\u0316"]), min_size=1, max_size=4
).map("".join)


def assert_linear(work, make, size=4000):
    """One large input against as much in small ones, by CPU time. Quadratic work would take 16 times that."""

    def seconds(given, repeats):
        start = time.thread_time()
        for _ in range(repeats):
            work(given)
        return time.thread_time() - start

    small, large = make(size), make(GROWTH * size)
    assert any(seconds(large, 1) < 5 * seconds(small, GROWTH) + 0.02 for _ in range(3))


def test_the_measure_catches_quadratic_work():
    with pytest.raises(AssertionError):
        assert_linear(lambda text: [text[at:].count("b") for at in range(len(text))], "a".__mul__, 1500)


@pytest.fixture(scope="module", params=["t5", "bart", "marian", "fairseq"])
def tasks(request, tiny, tmp_path_factory):
    if request.param != "fairseq":
        return tiny(request.param).generator.tasks
    folder = tmp_path_factory.mktemp("fairseq")
    return Generator(export_bundle(save_translator(folder)[0], folder / "bundle"), threads=1).tasks


@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])
@given(unit=UNIT, split=st.booleans())
@example(unit=" ", split=False)
@example(unit="«", split=True)
@example(unit="ferry", split=False)
@example(unit="\u0301\u0316", split=False)
def test_from_text_to_requests(tasks, unit, split):
    def prepare(text):
        with suppress(InputError):
            tasks.from_text(normalise_nfc(text), Options(split_sentences=split, truncate=True))

    with pytest.MonkeyPatch.context() as patch:  # so that this thread does all the work
        patch.setattr("blockdraft.text.tokenizer.LONG_TEXT", 10**6)
        assert_linear(prepare, lambda size: "translate a to b: Wow!!!" + (unit * size)[:size], 1500)


@pytest.mark.parametrize("unit", ["1", "1,", "1 000 ", "$1 ", "A-", "A1", "12 pounds ", "the end of it "])
def test_the_checks(unit):
    def check(text):
        lost_amounts(text, "7 Euro " + text[1:])
        find_fault(*[Sample(each, list(each.encode())) for each in (text, text[1:])], GERMAN, is_whole=True)

    assert_linear(check, lambda size: "Go " + unit * (size // len(unit)), 1000)


def test_an_instruction_is_not_repeated_at_any_length(tiny):
    text = "translate a to b:" + " " * 50_000 + "One. Two."
    answer = tiny("bart").generator.tasks.from_text(text, Options(split_sentences=True))
    assert [decoding.source_tokens < 40 for decoding in answer.decodings] == [True, True]


@settings(max_examples=10, phases=[Phase.explicit, Phase.generate])
@given(st.text('a",', min_size=1, max_size=8))
@example('a","b')
@example('1,"a')
def test_reading_a_table(row):
    def read(rows):
        lines = (Line(*pair) for pair in enumerate(rows, 1))
        return list(Table(lines, "table", "text", ",", with_bom=False).records)

    assert_linear(read, lambda size: ["id,text", '0,"open', *[row] * size], 200)


def test_resuming_and_extending_rows():
    table = Table(iter(()), "table", "text", ",", with_bom=False)
    assert_linear(lambda data: list(table.split_output(io.BytesIO(data))), lambda size: b'"' + b"a\n" * size)
    assert_linear(
        lambda row: extended(row, {"a": 1}, ["a"]), lambda size: "{" + '"a":1,' * size + '"b":2}', 500
    )


def test_a_body_that_arrives_in_pieces():
    def read(body):
        async def stream():
            for start in range(0, len(body), 100):
                yield body[start : start + 100]

        asyncio.run(read_body(SimpleNamespace(headers={}, stream=stream), Settings()))

    assert_linear(read, lambda size: b'{"prompt":[' + b" " * size, 30_000)


SPANS = ["{", "{a}{", "%0", "a.", "a@", "http://(", "🙂", "&a"]
SPANS += [
    "`",
    "```a",
    "[a",
    "[a](",
    "![",
    "[[",
    "[a=",
    "<a=",
    "**a",
    "a_",
    "/a",
    "\\n",
    '"A. ',
    "{a, select, a {",
]
MARKUP = [
    *(
        "<a ",
        '<a "',
        '<a b="',
        "<a b='>'",
        "</",
        "</a ",
        "<!--",
        "<!-->",
        "<!a",
        "<?",
        "<?a",
        "<![",
        "<![CDATA[",
    ),
    *("<!DOCTYPE a [", "] ", "<b>a", "<b>a</b> ", "</b>", "<x>", "<code>", "<script>", "<p>a", "<x/>\n"),
]


@pytest.mark.parametrize(
    ("dialect", "unit"), [*product(["text"], SPANS), *product(["text", "html", "xml"], MARKUP)]
)
def test_documents_are_read_and_masked_in_linear_time(tiny, dialect, unit):
    tokenizer, reader = (
        tiny("t5").generator.tokenizer,
        Reader(Markup(dialect), {"text": "guess", "html": "join", "xml": "split"}[dialect]),
    )

    def work(text):
        for part in read_document(
            text, protect=True, split=partial(split_sentences, language="en"), reader=reader
        ):
            if isinstance(part, Segment):
                Masked(part, tokenizer)

    assert_linear(work, lambda size: "Go " + unit * (size // len(unit)), 1000)
