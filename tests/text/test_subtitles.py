"""A sentence of a subtitle file is read whole, and its cues are left as they are."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.text.documents.subtitles import SRT, WEBVTT
from tests.test_linear_time import assert_linear
from tests.text.formats import read_by_model, rewritten

CAPTIONS = """\
WEBVTT - A film
Kind: captions

STYLE
::cue { color: red }

NOTE This is not
spoken.

first cue
00:01.000 --> 00:02.000 align:start line:0
<v Ann Lee>Fish &amp; chips are
<c.red>very</c> good

00:02.000 --> 00:04.000
on Fridays.</v>
"""
SYNTAX = [*"<>{}\\&-\n 1a.♪", "-->", "<i>", "</i>", "{\\an8}", "&lt;", "...", "00:00:01,000 --> 00:00:02,000"]
NOISE = st.lists(st.sampled_from(SYNTAX), min_size=1, max_size=12).map("".join)


def srt(*cues, pause=0):
    starts = (index * (1 + pause) for index in range(len(cues)))
    return "\n".join(
        f"{number}\n00:00:{start:02},000 --> 00:00:{start + 1:02},000\n{cue}\n"
        for number, (start, cue) in enumerate(zip(starts, cues, strict=True), 1)
    )


@pytest.mark.parametrize(
    ("cues", "read"),
    [
        (["The ferry\nleaves at", "noon. Be", "there."], ["The ferry leaves at noon.", "Be there."]),
        (["I went to see", "Ann."], ["I went to see Ann."]),
        (["Ask Mr.", "Lee."], ["Ask Mr. Lee."]),
        (["I thought...", "...we could go."], ["I thought we could go."]),
        (["Well...", "Go home."], ["Well...", "Go home."]),
        (["- Who is it\n- It is me"], ["Who is it", "It is me"]),
        (["{\\an8}<i>The ferry</i>", "<i>is late.</i>"], ["The ferry is late."]),
        (["<i>This</i> is <b>late</b>"], ["§This§ is §late§"]),
        (["[door slams]", "who is it", "ANN: It is me."], ["[door slams]", "who is it", "ANN: It is me."]),
        (["♪ Row the boat ♪", "♪ down the stream ♪"], ["Row the boat", "down the stream"]),
        (["Chapter one", "The ferry is late."], ["Chapter one", "The ferry is late."]),
        (["It costs\n42", "", "euros."], ["It costs 42 euros."]),
        (["One.\n\nTwo."], ["One.", "Two."]),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_model_reads_whole_sentences(cues, read, end):
    assert read_by_model(srt(*cues).replace("\n", end), SRT) == read


def test_a_long_pause_ends_a_sentence_unless_a_small_letter_follows():
    assert read_by_model(srt("Berlin", "Ann is", "late.", pause=5), SRT) == ["Berlin", "Ann is late."]


def test_cues_need_no_blank_line_between_them():
    assert read_by_model(srt("One.", "Two.").replace("\n\n", "\n"), SRT) == ["One.", "Two."]


def test_captions_without_stops_are_cut_at_cues():
    read = read_by_model(srt(*["and so we went on and on"] * 50), SRT)
    assert " ".join(read) == " ".join(["and so we went on and on"] * 50)
    assert 200 < max(map(len, read)) < 450


def test_only_the_cues_of_webvtt_are_read():
    assert read_by_model(CAPTIONS, WEBVTT) == ["Fish & chips are §very§ good on Fridays."]


def test_a_break_between_cues_must_stay_and_one_within_a_cue_need_not():
    joints = [mark for mark in SRT.markup(srt("The ferry\nleaves at", "noon.")) if mark.reads_as]
    assert [mark.must_stay for mark in joints] == [False, True]


@settings(max_examples=300)
@given(st.lists(NOISE, max_size=4), st.sampled_from([SRT, WEBVTT]))
def test_any_cues_are_read_without_loss(cues, reader):
    assert rewritten(srt(*cues), reader, None) == srt(*cues)


@settings(max_examples=200)
@given(NOISE)
def test_what_the_model_writes_is_no_tag_timing_or_line(words):
    for reader in (SRT, WEBVTT):
        assert not re.search(r"</?[a-z]|\{\\|-->|\n", reader.escape(words))
    assert html.unescape(WEBVTT.escape(words)).split() == words.replace("{\\", "(\\").split()
    assert SRT.escape("Q&A: 2 < 3 <3") == "Q&A: 2 < 3 <3"


@pytest.mark.parametrize(
    "unit", [" ", "<i>", "<a", "{\\", "a\n", "a ", ".", "1", "<i>a", "♪ a", "\n0:01 --> 0:02\na"]
)
def test_time_is_linear(unit):
    def work(text):
        SRT.markup(text)
        SRT.escape(text)

    assert_linear(work, lambda size: srt(f"a{unit * (size // len(unit))}b"), 1000)
