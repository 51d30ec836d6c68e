"""A file whose lines are not inputs is refused before anything is written, with the way to read it."""

import os
import textwrap
import time

import pytest

from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.reader import iter_texts, open_source
from tests.tiny import CORPUS

WRAPPED = textwrap.fill(" ".join(CORPUS), 60)


@pytest.mark.parametrize(
    "name", ["a.json", "a.PO", "a.xml.gz", "a.xliff", "a.yaml", "a.yml", "a.tex", "a.properties", "a.ass"]
)
def test_a_resource_file_is_refused_by_name_unless_it_is_called_text(saved, name):
    with pytest.raises(
        FileError, match=f"{name}.*JSON Lines or CSV.*serve.*localisation.*DeepL.*--format text"
    ):
        open_source(saved("Save\n", name))
    assert list(iter_texts(saved("Save\n", name, format="text"))) == ["Save"]


@pytest.mark.parametrize("name", ["train.ts", "train.arb", "train.pl", "train.json.en", "input"])
def test_a_language_code_is_no_format_and_content_is_not_judged(saved, name):
    lines = ["{", 'msgid "Save"', "<!DOCTYPE html>"]
    assert list(iter_texts(saved("\n".join(lines), name))) == lines


def test_json_lines_may_be_named_json_but_one_spread_object_is_refused(saved):
    assert list(iter_texts(saved('\n{"text": "a"}\n{"text": "b"}', "a.json", field="text"))) == ["", "a", "b"]
    for content in ('{\n  "text": "a"\n}', '[{"text": "a"}]'):
        with pytest.raises(FileError, match="is JSON, and"):
            open_source(saved(content, "a.json", field="text"))


@pytest.mark.parametrize(
    "content",
    [
        WRAPPED,
        "The council said that it would\nclose the bridge.\n",
        "Closure\nThe council will close the\nbridge on Monday. Drivers should use the road to\nBerlin.",
        "\n".join(textwrap.wrap("今天天气很好我们一起去公园散步然后回家吃饭。" * 4, 15)),
    ],
)
def test_wrapped_text_is_refused_until_the_unit_is_named(saved, content):
    for settings in ({}, {"format": "text"}):
        with pytest.raises(FileError, match=r"--unit paragraph.*--unit file.*--unit line"):
            open_source(saved(content, **settings))
    assert list(iter_texts(saved(content, unit="line"))) == content.splitlines()
    assert len(list(iter_texts(saved(content, unit="paragraph")))) == 1


@pytest.mark.parametrize(
    "lines",
    [
        [],
        CORPUS,
        [text.lower() for text in CORPUS],
        ["how do i reset my password", "where is my last order now", "can i change the address"],
        ["thanks", "the parcel never came to my house", "ok", "can you send it again today", "any news?"],
        ["Council to close the old bridge", "Ferry fares to rise in spring", "Will the school reopen?"],
        ["{name} has left.", "[Music]", "<b>Save</b> now", "#1 in sales", "Note: it is shut."],
        ["# 8 scores a goal.", "[1] See below.", "www.example.com is down."],
    ],
)
def test_ordinary_lines_are_read(saved, lines):
    assert list(iter_texts(saved("\n".join(lines)))) == lines


@pytest.fixture
def pipe():
    """Yield a pipe's name, and a function that writes to it. It stays open."""
    reading, writing = os.pipe()
    yield InputFile(f"/dev/fd/{reading}"), lambda text: os.write(writing, text.encode())
    os.close(writing)
    os.close(reading)


def test_a_pipe_is_judged_by_what_has_arrived(pipe):
    source, write = pipe
    write(WRAPPED + "\n")
    with pytest.raises(FileError, match="--unit paragraph"):
        open_source(source)


def test_a_pipe_that_is_fed_a_line_at_a_time_is_not_kept_waiting(pipe):
    source, write = pipe
    texts, start = iter_texts(source), time.monotonic()
    for line in WRAPPED.splitlines():
        write(f"{line}\n")
        assert next(texts) == line
    assert time.monotonic() - start < 5


@pytest.mark.parametrize(("name", "remedy"), [("a.txt", "--unit"), ("a.po", "DeepL")])
def test_generate_refuses_before_it_loads_or_writes(cli, saved, tmp_path, name, remedy):
    (output := tmp_path / "out").write_text("Kept.")
    done = cli("generate", "no such model", "-i", saved(WRAPPED, name).path, "-o", output)
    assert done.exit_code == 1
    assert remedy in done.stderr
    assert output.read_text() == "Kept."
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("command", ["bench", "check"])
def test_a_missing_input_is_reported_before_the_model_is_loaded(cli, tmp_path, command):
    done = cli(command, "no such model", "-i", tmp_path / "absent.txt")
    assert done.exit_code == 1
    assert "absent.txt: there is no such file" in done.stderr


@pytest.mark.parametrize(("name", "cause"), [("a.md", "only `blockdraft generate`"), ("a.txt", "--unit")])
def test_the_other_commands_refuse_documents_and_wrapped_text(cli, tiny, bundle_copy, saved, name, cause):
    bundle, path = bundle_copy(tiny("t5", calm=True, max_length=14).bundle), saved(WRAPPED, name).path
    for command, *flags in (
        ("check", "-i", path),
        ("bench", "-i", path),
        ("calibrate", "--samples", path),
        ("train", "--sources", path),
        ("score", "--sources", path, "--targets", path),
    ):
        done = cli(command, bundle, *flags)
        assert done.exit_code == 1, command
        assert cause in done.stderr, command
