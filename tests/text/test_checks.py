"""What the checks make of a source and its output. No model is involved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.bundle.manifest import Purpose
from blockdraft.text.amounts import lost_amounts
from blockdraft.text.checks import Fault, Sample, find_fault


def lost(source, output):
    return [source[mark.start : mark.end] for mark in lost_amounts(source, output)]


def fault(source, output, languages=("en", "de")):
    samples = (Sample(text, list(text.encode())) for text in (source, output))
    return find_fault(*samples, Purpose("translation", *languages), is_whole=True)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("It is £25.00.", "Es sind 25 £."),
        ("It is $1,180.50.", "Es sind 1.180,50 Dollar."),
        ("It is €2,450.", "C'est 2 450 euros."),
        ("It is $5m.", "Es sind 5 Mio. $."),
        ("It is 25 pounds.", "Es sind 25 Pfund."),
        ("It is 25 pounds.", "यह २५ पाउंड है।"),
        ("I have 2 cats.", "Ich habe zwei Katzen."),
        ("Come at 5:30 pm or 11pm.", "Komm um 17.30 oder 23 Uhr."),
        ("On 12.05.2024 in the 1990s.", "Am 05.12.2024 in den 90ern."),
        ("We have 50,000 users.", "我们有5万用户。"),
        ("Quote AB-1234X.", "Nennen Sie AB-1234X."),
    ],
)
def test_an_amount_may_be_written_in_the_targets_way(source, output):
    assert lost(source, output) == []


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("Refund £25.00 now.", "Erstatten Sie 25.00€.", "£25.00"),
        ("Refund £25.00 now.", "Erstatten Sie 2500 £.", "£25.00"),
        ("Refund 40 USD now.", "Erstatten Sie 40 Euro.", "40 USD"),
        ("Refund ₩900 now.", "Erstatten Sie 900.", "₩900"),
        ("It is 25 pounds.", "Es sind 25 Euro.", "25 pounds"),
        ("We sold 95,853 vans.", "Wir verkauften 95.553 Wagen.", "95,853"),
        ("It starts on August 3.", "Es beginnt am 1. August.", "3"),
        ("Quote AB-1234X.", "Nennen Sie AB-1234.", "AB-1234X"),
    ],
)
def test_an_amount_keeps_its_digits_and_its_currency(source, output, expected):
    assert lost(source, output) == [expected]


@given(st.integers(0, 10**9), st.sampled_from("£$€¥₹"), st.integers(1, 999))
def test_any_sum_is_known_in_german_spelling_and_no_other_is(cents, sign, error):
    def german(cents):
        return f"{cents / 100:,.2f} {sign}".translate(str.maketrans(",.", ".,"))

    amount = f"{sign}{cents / 100:,.2f}"
    assert lost(f"Pay {amount} now.", f"Zahle {german(cents)}.") == []
    assert (
        lost(f"Pay {amount} now.", f"Zahle {german(cents + 100 * error + 1)}.") == [amount]
        or cents % 100 == 0
    )


@given(st.text(), st.text())
def test_no_text_makes_a_check_raise(source, output):
    assert all(each in source for each in lost(source, output))
    assert fault(source, output) in (None, *Fault)


@pytest.mark.parametrize(
    ("source", "output", "languages"),
    [
        ("Anna Smith", "Anna Smith", ("en", "de")),
        ("Hotel.", "Hotel.", ("en", "de")),
        ("Das ist schon auf Deutsch.", "Das ist schon auf Deutsch.", ("en", "de")),
        ("He read The New York Times Book Review.", "Er las The New York Times Book Review.", ("en", "de")),
        (
            'She sang "we will be there in the end".',
            'Sie sang gestern "we will be there in the end".',
            ("en", "de"),
        ),
        ("The house is small and old.", "Haus i liklik na olpela.", ("en", "tpi")),
        ("The house is small and old.", "La maison est petite et vieille.", (None, None)),
    ],
)
def test_names_titles_and_unknown_languages_are_no_fault(source, output, languages):
    assert fault(source, output, languages) is None


@pytest.mark.parametrize(
    ("source", "output", "languages"),
    [
        ("Good morning.", "Good morning.", ("en", "de")),
        ("Das Zimmer war sehr schmutzig.", "Die Lage ist wirklich sehr gut.", ("de", None)),
        ("Das Zimmer war sehr schmutzig.", "The room was very dirty there.", ("de", "fr")),
        (
            "The council said on Monday that it would close the old bridge for the summer.",
            "Le conseil a dit lundi qu'il allait fermer le vieux pont pendant tout l'été.",
            ("en", "de"),
        ),
        (
            "The released information included the home addresses and phone numbers.",
            "Die veröffentlichten Informationen included the home addresses and phone numbers.",
            ("en", "de"),
        ),
    ],
)
def test_another_language_is_a_fault(source, output, languages):
    assert fault(source, output, languages) is Fault.LANGUAGE
