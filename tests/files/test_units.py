"""`--unit` makes a paragraph or a whole file one input."""

import json
import textwrap
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Result
from blockdraft.errors import FileError, OptionError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import iter_texts, open_source
from blockdraft.options import MAX_CHARACTERS
from tests.tiny import CORPUS

PARAGRAPH = st.lists(st.sampled_from(["a", "The", "ferry", "left.", "7", "-", "café"]), min_size=1).map(
    " ".join
)
WRAPPED = "\n\n".join(textwrap.fill(text, 30) for text in CORPUS[:3])


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("bart", max_length=7).bundle


@given(
    paragraphs=st.lists(PARAGRAPH, min_size=1, max_size=4),
    width=st.integers(5, 30),
    gap=st.sampled_from(["\n\n", "\n \t\n", "\n\n\n\n"]),
    end=st.sampled_from(["\n", "\r\n", "  \n "]),
)
def test_wrapped_text_is_read_as_it_was_before_wrapping(saved, paragraphs, width, gap, end):
    content = gap.join(["", *(textwrap.fill(text, width) for text in paragraphs), ""]).replace("\n", end)
    assert list(iter_texts(saved(content, unit="paragraph"))) == paragraphs
    assert list(iter_texts(saved(content, unit="file"))) == ["\n\n".join(paragraphs)]


def test_headings_and_items_keep_their_lines_if_asked(saved):
    source = saved(
        "Opening hours\nThe shop is shut.\nIt opens at\nnine.\n- Bring a\n  bag\n- Wait", unit="file"
    )
    [record] = open_source(source).for_model(summarises=False, splits_sentences=True).records
    assert record.text == "Opening hours\nThe shop is shut. It opens at nine.\n- Bring a bag\n- Wait"


@pytest.mark.parametrize("unit", ["paragraph", "file"])
@pytest.mark.parametrize(("flags", "lines"), [([], 2), (["--raw"], 1), (["--no-split-sentences"], 1)])
def test_items_keep_their_lines_whenever_sentences_are_split(cli, bundle, unit, flags, lines):
    flags = "--prefix=translate English to German: ", f"--unit={unit}", *flags
    assert len(cli("generate", bundle, *flags, stdin="- One\n- Two\n").stdout.splitlines()) == lines


def test_a_bad_paragraph_affects_no_other_and_a_bad_file_is_refused(saved):
    content = b"One\n\nA\ncaf\xe9\nbar\n\n" + b"word\n" * MAX_CHARACTERS + b"\nLast\n"
    first, undecoded, long, last = open_source(saved(content, unit="paragraph")).records
    assert first.text == "One"
    assert last.text == "Last"
    assert undecoded.number == 3
    assert long.number == 7
    assert "line 4" in undecoded.error
    assert "200,000 characters" in long.error
    with pytest.raises(FileError, match=r"Line 4 .*--encoding"):
        open_source(saved(content, unit="file"))


def test_a_huge_input_is_never_held_in_memory(saved):
    path = saved((b"word " * 200 + b"\n") * 20_000).path
    tracemalloc.start()
    try:
        [record] = open_source(InputFile(path, unit="paragraph")).records
        with pytest.raises(FileError, match=r"200,000 characters.*--unit paragraph"):
            open_source(InputFile(path, unit="file"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert record.text == ""
    assert peak < 2_000_000


@pytest.mark.parametrize("settings", [{"path": "a.csv"}, {"field": "text"}, {"format": "jsonl"}])
def test_a_unit_is_for_plain_text(settings):
    with pytest.raises(OptionError, match="unit paragraph is for plain text"):
        InputFile(**{"path": "-", "unit": "paragraph"} | settings)


@given(st.lists(st.sampled_from(["", " ", "a", "a\nb", "a\n\nb\n"]), min_size=1, max_size=5))
def test_an_output_splits_into_the_paragraphs_that_were_written(saved, outputs):
    layout = open_source(saved("x\n\n" * len(outputs), unit="paragraph"))
    written = [
        layout.render(record, Result(text=text, finish_reason="stop"), "output").encode()
        for record, text in zip(layout.records, outputs, strict=True)
    ]
    assert list(layout.split_output(b"".join(written).splitlines(keepends=True))) == written


def test_each_unit_is_decoded_like_its_text(cli, bundle):
    def run(*arguments, stdin=WRAPPED):
        return cli("generate", bundle, *arguments, stdin=stdin).stdout

    assert run("--unit=paragraph") == "\n".join(run(text) for text in CORPUS[:3])
    whole, given = (json.loads(run("--json", last)) for last in ("--unit=file", "\n\n".join(CORPUS[:3])))
    assert whole["token_ids"] == given["token_ids"]


@pytest.mark.parametrize("unit", ["paragraph", "file"])
def test_a_job_cut_at_or_beside_any_line_end_resumes(cli, bundle, saved, tmp_path, unit):
    source, output = saved("- One\n- Two\n\nThe ferry is\nlate.\n"), tmp_path / "out"
    command = "generate", bundle, "-i", source.path, "-o", output, "--split-sentences", "--resume"
    cli(*command, f"--unit={unit}")
    whole = output.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    assert len(ends) == 4
    for cut in {end + offset for end in ends for offset in (0, 1)}:
        output.write_bytes(whole[:cut])
        assert cli(*command, f"--unit={unit}").exit_code == 0
        assert output.read_bytes() == whole
    assert "0 lines after" in cli(*command, f"--unit={unit}").stderr
    assert "the --unit differs" in cli(*command).stderr
    output.write_bytes(whole[:-1] + b" edited\n")
    assert "last record" in cli(*command, f"--unit={unit}").stderr


def test_defaults_are_not_stored_so_that_earlier_jobs_resume(cli, bundle, tmp_path):
    cli("generate", bundle, "-o", tmp_path / "out", "--unit=line", stdin="Hi.\n")
    flags = [name for name in json.loads((tmp_path / ".out.job").read_text().split("\n")[0]) if "--" in name]
    assert flags == ["--precision", "--field", "--encoding", "--format", "--output-field", "--json"]


def test_sources_and_targets_share_the_unit(cli, bundle, saved):
    sources, targets = saved(WRAPPED, "sources").path, saved("A\nb\n\nC\n\nD\ne\n", "targets").path
    done = cli("score", bundle, "--sources", sources, "--targets", targets, "--unit=paragraph")
    assert [json.loads(row)["text"].strip() for row in done.stdout.splitlines()] == ["A b", "C", "D e"]
