"""`generate` translates a document in place, or fails and writes nothing."""

import gzip
import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.errors import FileError
from blockdraft.files.document import MAX_DOCUMENT_BYTES, Document
from blockdraft.text.context import Context
from blockdraft.text.output import Output
from tests.files.test_long_jobs import SHARES_FIXTURES
from tests.text.test_markdown import PAGE
from tests.text.test_subtitles import CAPTIONS, srt

# The word "ferry" is text wherever it stands, and "kept" never is.
DOCUMENTS = {
    "a.html": '<html>\n<p title="kept">The ferry\n  is <b>a café</b> ferry.</p>\n<script>kept</script>',
    "a.md": "---\na: kept\n---\n# The ferry\n\n> A café ferry is\n> a [ferry](kept) `kept`.\n\n    kept",
    "a.srt": srt(
        "{\\an8}<i>The ferry</i>", 'is a <font color="kept">café</font> ferry.', "- A ferry?\n- No."
    ),
    "a.vtt": "WEBVTT\n\nNOTE kept\n\nkept\n00:01.000 --> 00:02.000 region:kept\n<v kept>A café\nferry.",
}


@pytest.fixture(scope="module")
def bundle(tiny):
    return tiny("bart", max_length=7).bundle


@pytest.fixture
def rewrite(cli, bundle, tmp_path, monkeypatch):
    """`rewrite(content, name, *flags)` runs a model that writes `rewrite.model(source)`."""

    def decode(context, prompt, *, streamed=False):
        run.read.append(source := context.tokenizer.decode(prompt.source_ids))
        tokens = context.tokenizer.encode_target(run.model(source))
        yield from ()
        return [Output(tokenizer=context.tokenizer, tokens=tokens, drafted=[False] * len(tokens))]

    def run(content, name, *flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("generate", bundle, "-i", tmp_path / name, *flags)

    run.model, run.read = lambda source: source.replace("ferry", "barge"), []
    monkeypatch.setattr(Context, "decode", decode)
    return run


@pytest.mark.parametrize("name", DOCUMENTS)
@settings(max_examples=10, suppress_health_check=SHARES_FIXTURES)
@given(
    ends=st.lists(st.sampled_from(["\n", "\r\n"]), min_size=1, max_size=3) | st.just(["\r"]),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-be", "cp1252"]),
    bom=st.booleans(),
    last=st.sampled_from(["", "\n", "\n\n"]),
)
def test_only_the_words_change(rewrite, name, ends, encoding, bom, last):
    text = re.sub("\n", lambda found: ends[found.start() % len(ends)], DOCUMENTS[name] + last)
    text = "\ufeff" * (bom and encoding != "cp1252") + text
    done = rewrite(text.encode(encoding), name, *["--encoding=cp1252"] * (encoding == "cp1252"))
    assert done.stdout_bytes == text.replace("ferry", "barge").encode(encoding)
    assert "1 document in" in done.stderr


@pytest.mark.parametrize(
    ("name", "text"), [("a.md", PAGE), ("a.vtt", CAPTIONS), ("a.md", ""), *DOCUMENTS.items()]
)
@pytest.mark.parametrize("flags", [[], ["--raw"], ["--protect", "--split-sentences"]])
def test_a_model_that_copies_gives_the_file_back(rewrite, name, text, flags):
    rewrite.model = str
    assert rewrite(text, name, *flags).stdout_bytes == text.encode()
    assert bool(rewrite.read) == bool(text)


def test_accents_are_composed_for_the_model_and_nowhere_else(rewrite):
    assert (
        rewrite("The cafe\u0301 ferry\n\n    cafe\u0301", "a.md").stdout == "The café barge\n\n    cafe\u0301"
    )


def test_the_format_may_be_named_and_the_file_piped_or_compressed(rewrite, cli, bundle):
    text = DOCUMENTS["a.md"]
    assert rewrite(gzip.compress(text.encode()), "a.MD.gz").stdout == text.replace("ferry", "barge")
    assert cli("generate", bundle, "--format=markdown", stdin=text).stdout == text.replace("ferry", "barge")
    assert json.loads(rewrite(text, "a.md", "--json").stdout)["text"] == text.replace("ferry", "barge")
    assert rewrite("    ferry\n", "a.md", "--format=text").stdout.strip() == "barge"


@pytest.mark.parametrize(
    ("content", "flags", "written"),
    [
        (b'<meta charset="latin1"><p>ferry', [], b'<meta charset="latin1"><p>F\xe4hre &#8364;'),
        (b'<meta charset="latin1"><p>\x93ferry', [], b'<meta charset="latin1"><p>\x93F\xe4hre \x80'),
        ('<meta charset="latin1"><p>é ferry'.encode(), [], '<meta charset="latin1"><p>é Fähre €'.encode()),
        (b'<meta charset="utf-16"><p>ferry', [], '<meta charset="utf-16"><p>Fähre €'.encode()),
        (
            b"0:01 --> 0:02\nferry",
            ["--format=srt", "--encoding=latin1"],
            "\ufeff0:01 --> 0:02\nFähre €".encode(),
        ),
    ],
)
def test_a_character_that_the_encoding_lacks_is_not_lost(rewrite, content, flags, written):
    rewrite.model = lambda source: source.replace("ferry", "Fähre €")
    assert rewrite(content, "a.html", *flags).stdout_bytes == written


def test_formatting_that_would_break_keeps_its_source_with_a_warning(rewrite):
    rewrite.model = lambda source: source.replace(" ferry", "barge")
    done = rewrite("One ferry\n\nA _big_ ferry\n", "a.md")
    assert done.stdout == "Onebarge\n\nA _big_ ferry\n"
    assert re.search(r"a\.md: The translation of line 3 .*1 warning \(formatting: 1\)", done.stderr, re.S)


@pytest.mark.parametrize("flag", ["--strict", "--max-new-tokens=2"])
def test_a_document_that_fails_writes_nothing(rewrite, tmp_path, flag):
    rewrite.model = lambda source: source.replace(" ferry", "barge")
    (kept := tmp_path / "kept.md").write_text("Kept.")
    for output in (kept, tmp_path / "new.md", "-"):
        done = rewrite("One ferry\n\nA _big_ ferry\n", "a.md", flag, "-o", output, "--overwrite")
        assert done.exit_code == 1
        assert re.search(f"nothing was written.*{flag.partition('=')[0]}", done.stderr)
        assert done.stdout == ""
    assert kept.read_text() == "Kept."
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.md", "kept.md"]


def test_resuming_keeps_a_finished_document_and_redoes_a_torn_one(rewrite, tmp_path):
    command = DOCUMENTS["a.md"], "a.md", "-o", (output := tmp_path / "out.md"), "--resume"
    rewrite(*command)
    whole = output.read_bytes()
    rewrite.read.clear()
    assert "0 documents after 1 from before" in rewrite(*command).stderr
    assert not rewrite.read
    output.write_bytes(whole[:30])
    assert rewrite(*command).exit_code == 0
    assert output.read_bytes() == whole
    assert "Cannot resume" in rewrite("Another text", *command[1:]).stderr


def test_a_summariser_reads_the_words_alone(rewrite):
    done = rewrite(DOCUMENTS["a.html"] + "<h1>Use <code>it</code>", "a.html", "--prefix=summarize: ")
    assert rewrite.read == ["summarize: The ferry is a café ferry.\n\nUse it"]
    assert done.stdout == "summarize: The barge is a café barge.\n\nUse it\n"


@pytest.mark.parametrize(
    ("content", "name", "flags", "message"),
    [
        (b"One\ncaf\xe9", "a.md", [], "Line 2 .* --encoding"),
        ("Only words.", "a.srt", [], "no subtitle's timing.*--format text"),
        ("Words.", "a.md", ["--unit=paragraph"], "--unit is for plain text.*--format text"),
        ("Words.", "a.txt", ["--format=html", "--field=a"], "HTML has no fields"),
        (gzip.compress(b"line\n" * 9000, mtime=0)[:-20], "a.md.gz", [], "Copy it again"),
    ],
    ids=["encoding", "no cues", "unit", "field", "cut gzip"],
)
def test_a_document_that_cannot_be_read_is_explained(rewrite, content, name, flags, message):
    done = rewrite(content, name, *flags)
    assert done.exit_code
    assert re.search(message, done.stderr)


def test_a_document_over_the_limit_is_refused_without_being_parsed(saved):
    source, start = saved(gzip.compress(b"*a " * MAX_DOCUMENT_BYTES, 1), "a.md.gz"), time.process_time()
    with pytest.raises(FileError, match="5,000,000 bytes"):
        Document(source)
    assert time.process_time() - start < 1


@pytest.mark.real
def test_a_real_model_translates_each_format_in_place(cli, published, saved):
    bundle = published("google-t5/t5-small", task="translation_en_to_de").bundle
    documents = {
        "a.html": (
            "<p>The house is\n<b>very</b> big.</p>\n<script>price * count</script>\n",
            r"<p>Das Haus\sist\s<b>sehr</b>\sgroß\.</p>\n<script>price \* count</script>\n",
        ),
        "a.md": (
            "> The house is\r\n> very big.\r\n\r\n```\r\nmake clean all\r\n```",
            r"> Das Haus ist\r\n> sehr groß\.\r\n\r\n```\r\nmake clean all\r\n```",
        ),
        "a.srt": (srt("- The house is", "very big."), re.escape(srt("- Das Haus ist", "sehr groß."))),
    }
    for name, (text, expected) in documents.items():
        done = cli("generate", bundle, "-i", saved(text, name).path, "--strict")
        assert re.fullmatch(expected, done.stdout_bytes.decode())
