"""The reader takes files as people save them. No model is involved."""

import csv
import gzip
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Result
from blockdraft.errors import FileError
from blockdraft.files.lines import MAX_LINE_CHARACTERS
from blockdraft.files.reader import iter_texts, open_source

LINE = st.text(st.sampled_from("ab ,;\t\"'é€漢🙂\u2028\x85\x0c"), max_size=12)
CELL = st.text(st.sampled_from('ab ,;\t"é\n'), max_size=8)


def read(source):
    return [(record.text, record.error) for record in open_source(source).records]


def rewritten(source):
    layout = open_source(source)
    results = [
        (
            record,
            Result(
                text="" if record.error else record.text.upper(), finish_reason="stop", error=record.error
            ),
        )
        for record in layout.records
    ]
    return layout.preamble("output") + "".join(layout.render(*pair, "output") for pair in results)


@given(
    lines=st.lists(LINE, max_size=5).map(lambda lines: ["A first line", *lines, "last"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    form=st.sampled_from(["NFC", "NFD"]),
    ended=st.booleans(),
    zipped=st.booleans(),
)
def test_every_way_of_saving_gives_the_clean_lines(saved, lines, encoding, end, form, ended, zipped):
    content = unicodedata.normalize(form, end.join(lines) + end * ended).encode(encoding)
    assert list(iter_texts(saved(gzip.compress(content) if zipped else content))) == lines


@given(st.lists(st.binary(max_size=9).map(lambda line: b"x" + line.translate(None, b"\r\n\0")), min_size=1))
def test_any_bytes_give_one_record_a_line_and_are_never_garbled(saved, lines):
    for line, (text, error) in zip(lines, read(saved(b"\n".join(lines))), strict=True):
        assert "--encoding" in error if error else text.encode() == line


def test_a_legacy_encoding_is_read_when_named(saved):
    content = "plain\ncafé €5\n".encode("cp1252")
    assert [bool(error) for _, error in read(saved(content))] == [False, True]
    assert list(iter_texts(saved(content, encoding="cp1252"))) == ["plain", "café €5"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_or_a_latin_start_is_read_when_named_and_never_garbled(saved, encoding):
    content = "λέξη\nζωή\n".encode(encoding)
    with pytest.raises(FileError, match="--encoding, such as utf-16-le"):
        read(saved(content))
    assert list(iter_texts(saved(content, encoding=encoding))) == ["λέξη", "ζωή"]


@pytest.mark.parametrize(
    ("written", "named"), [("utf-8-sig", "cp1252"), ("utf-16-be", "utf-16"), ("utf-16-le", "utf-16")]
)
def test_a_mark_overrides_the_named_encoding_and_the_byte_order_need_not_be_named(saved, written, named):
    assert list(iter_texts(saved("café\nend\n".encode(written), encoding=named))) == ["café", "end"]


def test_a_line_past_the_limit_affects_no_other(saved):
    [first, (_, error), last] = read(saved(f"a\n{'x' * 3 * MAX_LINE_CHARACTERS}\nb"))
    assert first == ("a", None)
    assert "1,000,000 characters" in error
    assert last == ("b", None)


@given(
    rows=st.lists(st.tuples(CELL, CELL, CELL).map(list) | st.just([]), max_size=6),
    delimiter=st.sampled_from(",;\t"),
    header=st.sampled_from(["text", "TEXT", " Text "]),
    title=st.sampled_from(["", "Our texts, 2026\r\n\r\n", "sep=;\r\n"]),
)
def test_a_table_keeps_its_rows_and_other_cells(saved, rows, delimiter, header, title):
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows([["id", header, "note"], *rows])
    written = rewritten(saved(title + stream.getvalue(), "input.csv", field="text"))
    assert written.startswith(title)
    assert list(csv.reader(io.StringIO(written[len(title) :], newline=""), delimiter=delimiter)) == [
        ["id", header, "note", "output"],
        *(row and [*row, row[1].upper()] for row in rows),
    ]


@pytest.mark.parametrize("delimiter", ";,|\t")
@pytest.mark.parametrize("title", ["", "Our texts\r\n\r\n"])
def test_a_tsv_may_have_any_delimiter(saved, delimiter, title):
    rows = [["id", "text"], [1, "Well, yes; no"], [2, "a\tb"]]
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows(rows)
    source = saved(title + stream.getvalue(), "input.tsv", field="text")
    assert read(source) == [("Well, yes; no", None), ("a\tb", None)]
    assert rewritten(source).startswith(title + delimiter.join(["id", "text", "output"]))


@pytest.mark.parametrize("content", ["text\n{}\n", "id\ttext\n1\t{}\n", "Names, text, more\nid\ttext\n1\t{}"])
def test_commas_in_a_real_tsv_are_text(saved, content):
    text = "One, text; three|four"
    assert read(saved(content.format(text), "input.tsv", field="text")) == [(text, None)]


def test_stray_quotes_and_commas_affect_only_their_own_row(saved):
    table = 'id,text\n1,"open\n2,fine\n3,one, two\n4,"Hi" she said\n5\n6,"a, b"\n7,"never closed\n8,end\n'
    records = read(saved(table, "input.csv", field="text"))
    assert [error is None and text for text, error in records] == [
        '"open',
        "fine",
        False,
        '"Hi" she said',
        "",
        "a, b",
        '"never closed',
        "end",
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("layout", ["{id}|{text}", "{text}|{id}", "{id}|{text}|x", "{text}"])
@pytest.mark.parametrize("between", [[], ["A radio"], ["A radio", "", "A lamp"] * 30])
def test_two_stray_quotes_swallow_no_row(saved, delimiter, layout, between):
    texts = ["First", '"Great TV', *between, 'Size 55"', "Last"]
    rows = [layout.format(id=index, text=text) for index, text in enumerate(["text", *texts])]
    source = saved("\n".join(rows).replace("|", delimiter), "input.csv", field="text")
    records = list(open_source(source).records)
    assert [(record.text, record.error) for record in records] == [(text, None) for text in texts]
    assert [record.number for record in records if record.warning] == [3]


@pytest.mark.parametrize("cell", ["Hi,\nthanks, bye", "One\nTwo, three", 'A\n2,"b"', "a\n\nb\nc\n1,000"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_cell_with_line_breaks_stays_one_input(saved, cell, order):
    rows = [["id", "text"], [1, cell], [2, "end"]]
    csv.writer(stream := io.StringIO()).writerows(row[::order] for row in rows)
    assert read(saved(stream.getvalue(), "input.csv", field="text")) == [(cell, None), ("end", None)]


def test_a_cell_that_may_be_rows_gives_a_warning_with_its_lines(saved):
    [record] = open_source(saved('text\n"Great TV\nA radio\nso-called"\n', "input.csv", field="text")).records
    assert record.number == 2
    assert "quote in this line ends in line 4" in record.warning


@given(
    value=st.sampled_from(
        ["1e400", "1.10", "9" * 25, "9" * 5000, "-0", "NaN", '"\\u00e9\\/"', '{"output":[1.0,{}]}']
    ),
    space=st.sampled_from(["", " ", "\t "]),
    key=st.sampled_from(["n", "output", "outp\\u0075t"]),
)
def test_json_fields_keep_their_bytes(saved, value, space, key):
    def row(name):
        return space.join(["", "{", f'"{name}"', ":", value, ",", '"text":"a"', ',"d":1,"d":2', ""])

    written = rewritten(saved(row(key) + "}", "input.jsonl", field="text"))
    assert written == row("n" if key == "n" else "input_output") + ', "output": "A"}\n'


@pytest.mark.parametrize("text", ["=1+1", "+49 30", "-a", "@A1", " =a"])
def test_output_stays_text_in_a_spreadsheet(saved, text):
    assert rewritten(saved(f"text\n{text}\n", "input.csv", field="text")).endswith(f",'{text.upper()}\r\n")


def test_a_table_from_excel_is_written_back_with_a_bom(saved):
    assert (
        rewritten(saved("text\né\n".encode("utf-16"), "input.tsv", field="text"))
        == "\ufefftext\toutput\r\né\tÉ\r\n"
    )


def test_json_lines_keep_their_fields_and_their_positions(saved):
    lines = [
        '{"id": 1, "Text": "a\\u2028b", "output": 7}',
        "",
        "{oops",
        '{"id": 2}',
        '{"text": 3}',
        '{"text": null, "x": "\\ud800"}',
    ]
    written = rewritten(saved("\n".join(lines), "input.jsonl", field="text")).encode().decode().splitlines()
    first, blank, *rest = [json.loads(line or "null") for line in written]
    assert first == {"id": 1, "Text": "a\u2028b", "input_output": 7, "output": "A\u2028B"}
    assert blank is None
    assert ["error" in row for row in rest] == [True, True, True, False]
    assert rest[0]["line"] == "{oops"
    assert rest[1]["id"] == 2


@pytest.mark.parametrize(
    ("content", "name", "field", "message"),
    [
        ("id;title\n1;a\n", "input.csv", None, r"--field \(id, title\)"),
        ("id;title\n1;a\n", "input.tsv", None, r"--field \(id, title\)"),
        ("id\tname, text\n1\ta\n", "input.tsv", "text", r"no field 'text'"),
        ("Stock\nid,title\n1,a\n", "input.csv", "text", r"no field 'text'.*\(id, title\)"),
        ('{"title": "a"}\n', "input", "text", r"no field 'text'.*\(title\)"),
        ('{"title": "a"}\n', "input.jsonl.gz", None, "--format text"),
        ("text,Output\na,b\n", "input.csv", "text", "--output-field"),
        (b"PK\x03\x04....", "input.xlsx", None, "Office document"),
        # Named, since gzip's bytes hold the time, and parallel workers must collect the same ids.
        pytest.param(gzip.compress(b"line\n" * 9000)[:-20], "input.gz", None, "Copy it again", id="cut gzip"),
    ],
)
def test_a_file_that_cannot_be_read_is_explained(saved, content, name, field, message):
    with pytest.raises(FileError, match=message):
        rewritten(saved(content, name, field=field))
