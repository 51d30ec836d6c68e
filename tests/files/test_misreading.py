"""A file that is read as plain lines, and seems to be something else, gives one warning."""

import textwrap

import pytest

from blockdraft.files.reader import iter_texts, open_source
from tests.tiny import CORPUS

WRAPPED = textwrap.fill(" ".join(CORPUS), 60)


@pytest.fixture
def warnings(saved, caplog):
    def read(content, name="input", **settings):
        caplog.clear()
        texts = list(iter_texts(saved(content, name, **settings)))
        assert "unit" in settings or texts == content.splitlines()
        return caplog.messages

    return read


@pytest.mark.parametrize(
    "name", ["a.json", "a.PO", "a.srt.gz", "a.Md", "a.html", "a.xliff", "a.yml", "a.tex"]
)
def test_a_structured_name_gives_one_warning(warnings, name):
    [warning] = warnings(WRAPPED, name)
    assert all(part in warning for part in (name, "plain lines", "--field", "--protect", "--format text"))
    assert not warnings(WRAPPED, name, format="text")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ('\n{\n  "save": "Save"\n}\n', "JSON"),
        ('{"text": "Hi"}\n{"text": "Bye"}\n', "JSON"),
        ('["Save", "Open"]', "JSON"),
        ('# Copyright\n#: main.c:3\nmsgid "Save"\nmsgstr ""\n', "gettext"),
        ("1\n00:00:01,000 --> 00:00:02,000\nHi.\n", "subtitles"),
        ("WEBVTT\n\n00:01.000 --> 00:02.000\nHi.\n", "subtitles"),
        ("# Title\n\nSome text.\n", "Markdown"),
        ("<!DOCTYPE html>\n<p>Hi</p>\n", "HTML"),
        ('<?xml version="1.0"?>\n<a/>\n', "XML"),
        ("en:\n  save: Save\n", "YAML"),
        ("# Menus\nmenu.save=Save\n", "keys and values"),
        ('/* Menus */\n"save" = "Save";\n', "keys and values"),
        ("\\documentclass{article}\n", "LaTeX"),
    ],
)
def test_structured_content_gives_one_warning(warnings, content, kind):
    [warning] = warnings(content)
    assert kind in warning


@pytest.mark.parametrize(
    "content",
    [
        WRAPPED,
        "The council said that it would\nclose the bridge.\n",
        "Closure\nThe council will close the\nbridge on Monday. Drivers should use the road to\nBerlin.",
        "\n".join(textwrap.wrap("今天天气很好我们一起去公园散步然后回家吃饭。" * 4, 15)),
    ],
)
def test_wrapped_text_gives_one_warning_unless_the_unit_is_named(warnings, content):
    [warning] = warnings(content)
    assert "--unit paragraph" in warning
    assert not warnings(content, unit="line") + warnings(content, unit="paragraph")


@pytest.mark.parametrize(
    "lines",
    [
        [],
        CORPUS,
        [text.lower() for text in CORPUS],
        ["how do i reset my password", "where is my last order now", "can i change the address"],
        ["Council to close the old bridge", "Ferry fares to rise in spring", "Will the school reopen?"],
        ["{name} has left.", "[Music]", "<b>Save</b> now", "#1 in sales", "Note: it is shut."],
        ["# 8 scores a goal.", "[1] See below.", "www.example.com is down."],
    ],
)
def test_ordinary_lines_give_none(warnings, lines):
    assert not warnings("\n".join(lines))


def test_a_second_reading_is_quiet(saved, caplog):
    assert len(list(open_source(saved("{\n}", "a.json"), quiet=True).records)) == 2
    assert caplog.messages == []
