"""Where sentences end in text with line breaks, and what each of them starts with. No model is involved."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.text.instructions import split_instruction
from blockdraft.text.sentences import has_words, split_sentences, unwrapped

PROSE = [
    "The council said on Monday that it would close the well-known bridge between Upper Mill and Easton.",
    "Mr. Smith, who has led Northern Rail since 2019, put the cost at 25 million pounds.",
    "Will the buses to The Hague run?",
    "Nobody at the Department for Transport could say.",
]


def sentences(text, language="en"):
    return [unwrapped(piece) for piece in split_sentences(text, language) if has_words(piece)]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n  ", "\u2028"])
@pytest.mark.parametrize(
    "text",
    [
        "The council said that it would|close the bridge.",
        "the council said that it would|close the bridge",
        "The meeting will be held in|Berlin next week.",
        "The council said that Mayor|Jones would close the bridge.",
        "The repairs will cost about|25 million pounds.",
        "We met the mayor and Dr.|Smith at noon.",
        "We visited Paris,|Rome and many other places in the south of Europe.",
        '"Is the bridge shut?"|she asked.',
        "- Bring a passport and two|  Canadian forms.",
    ],
)
def test_a_lone_break_inside_a_sentence_is_a_space(text, end):
    assert sentences(text.replace("|", end)) == [" ".join(text.replace("|", " ").split())]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "The shop is shut.|Come back on Monday.",
        "The shop is shut.|70 people work there.",
        'He said "Go home.|Come back on Monday."',
        "The council said that it would||close the bridge.",
        "Bridge closure|Engineers found cracks in the bridge last week.",
        "Council to close the old bridge|It is unsafe.",
        "Annual Bridge Safety Report|Engineers found cracks.",
        "# What to bring|tickets and a passport.",
        "Bring these to the station:|- a ticket|- your passport and a pen|Trains leave at nine.",
        "Dear Mr Smith,|Thanks for your letter.|Best regards,|Anna",
        "Save your changes|Delete this file|Open a new window",
        "apples|green pears|milk",
        "Anna: are you coming tonight|bob: yes I am.",
        "Hi Anna,|thanks for the parcel.",
        "thanks for the update|see you at five",
        "My limit is 300 all in|thx",
        "通知|今天天气很好。|我们去公园。",
    ],
)
def test_other_breaks_part_sentences_and_survive(text, end):
    whole = text.replace("|", end)
    assert sentences(whole) == [line for line in text.split("|") if line]
    assert "".join(map(unwrapped, split_sentences(whole, "en"))) == whole


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", 'He said:| "|It is late.| We must go.|" |Then he left.'),
        ("en", '"|It is late.| We must go.|"'),
        ("en", "Call me| (|I am at home.| Knock twice.|) |Thanks."),
        ("en", '"Really?" Ann asked.'),
        ("en", "It's Bob's.| The kids' toys are here."),
        ("en", "They hung up on me.| Awful."),
        ("en", "I said no.| Nobody came."),
        ("en", "IT IS LATE!!!| I WANT MY MONEY"),
        ("en", "Wait…| We can go."),
        ("en", "thanks.| see you tomorrow"),
        ("en", "It is approx. two hours, says Dr. Smith of Acme Ltd. in St. Louis."),
        ("de", "Sie wohnt im 4. Stock."),
        ("de", "Er ist 25.| Sie ist 30."),
        ("km", "ខ្ញុំទៅផ្សារ។| គាត់នៅផ្ទះ។"),
        ("bo", "ང་འགྲོ་གི་ཡིན།| ཁོ་ཡོང་གི་རེད།"),
        ("th", "วันนี้ฝนตกหนักมาก| เราจะไม่ออกไปข้างนอก"),
        ("zh", "“|今天下雨。|我们不出门。|”|好的。"),
    ],
)
def test_sentences_end_inside_quotes_and_in_any_script_but_not_at_an_ordinal(language, text):
    pieces = [piece for piece in split_sentences(text.replace("|", ""), language) if piece.strip()]
    assert pieces == [piece.strip() for piece in text.split("|")]


def test_a_number_starts_an_item_only_in_a_list():
    assert sentences("Der Zug kommt am\n3. Oktober an.", "de") == ["Der Zug kommt am 3. Oktober an."]
    assert split_sentences("1) Plug it in\n2) Turn it on", "en") == ["1) Plug it in", "\n", "2) Turn it on"]
    assert split_sentences("1. Plug it in\n2. Turn it on", "en").count("\n") == 1


@pytest.mark.parametrize("width", range(36, 100, 3))
def test_wrapped_prose_has_the_sentences_of_the_clean_text(width):
    assert sentences(textwrap.fill(" ".join(PROSE), width)) == PROSE


@pytest.mark.parametrize(
    ("text", "joined"),
    [
        ("今天天气很好我们一起\n去公园散步。", "今天天气很好我们一起去公园散步。"),
        ("오늘은 날씨가 좋아서\n공원에 갑니다.", "오늘은 날씨가 좋아서 공원에 갑니다."),
        ("It is a well-\nknown bridge.", "It is a well-known bridge."),
        ("It has pre-\nand post-war parts.", "It has pre- and post-war parts."),
    ],
)
def test_no_space_is_put_inside_a_word(text, joined):
    assert sentences(text) == [joined]


def test_the_lines_of_a_chat_stay_apart_however_long_they_are():
    lines = ["has anybody seen the key to the bike shed", "it was on the hook by the", "door last night"]
    assert sentences("\n".join(lines), "en") == [lines[0], " ".join(lines[1:])]
    wrapped = "The key to the bike shed hung beside our\ndoor until last night"
    assert sentences(wrapped, "en") == [wrapped.replace("\n", " ")]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"aA1 .-#\n\n\r\f»。漢_", "Mr.", "it is in", "The", "2. "])).map("".join))
def test_pieces_join_to_the_text_and_no_sentence_keeps_a_break(text):
    pieces = split_sentences(text, None)
    assert "".join(pieces) == text
    for piece in pieces:
        assert len(unwrapped(piece).splitlines()) == 1 if has_words(piece) else unwrapped(piece) == piece


ADDED = ["<formal>", "[de]", "eng_Latn", "<b>", "<em>", "</em>", "<extra_id_0>", "COVID", "{0}", "<a>"]


@pytest.mark.parametrize(
    "instruction",
    [
        *(">>fra<< ", ">>zh-Hans<< ", "<2pt> ", "<2zh_Hant>", "__de__ ", "__zho_Hant__\n", " <2pt> "),
        *("<2pt> <formal> ", "[de]eng_Latn ", "<2de> translate English to Swiss German: "),
    ],
)
def test_tags_at_the_start_are_an_instruction(instruction):
    assert split_instruction(instruction + "One. Two.", ADDED) == (instruction, "One. Two.")


@pytest.mark.parametrize(
    "start",
    ["<b>", "<em>", "<extra_id_0> ", "<p>", "COVID ", "{0} ", "__init__ ", "<25> ", "eng_Latn", "A <2pt> "],
)
def test_markup_and_words_are_no_instruction(start):
    assert split_instruction(start + "One. Two.", ADDED) == ("", start + "One. Two.")
