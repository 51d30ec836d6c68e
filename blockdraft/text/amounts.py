"""Finding the sums, numbers and codes of a source that its translation has lost or changed."""

import re
import unicodedata
from collections.abc import Iterator

import regex

from blockdraft.text.documents import Mark

# A translation may spell a currency by its sign, its code or its name, whose stems are listed here.
_CURRENCIES = {
    "$": r"\$|\b(?:USD|CAD|AUD)\b|doll?ar|dólar|доллар|долар|美元|ドル|달러",
    "€": r"€|\bEUR\b|euro(?!p)|евро(?!п)|欧元|ユーロ|유로",
    "£": r"£|\bGBP\b|pound|pfund|livre|\blir[aeă]|libra|sterl|фунт|英镑|ポンド",
    "¥": r"¥|\b(?:JPY|CNY|RMB)\b|\byen|yuan|иен|юан|[円元]",
    "₹": r"₹|\bINR\b|r[ou]{1,2}p[ei]|руп",
    "CHF": r"\bCHF\b|fran[ck](?:s|en|hi|i|os)?\b",
}
_NAMES = {sign: re.compile(pattern, re.IGNORECASE) for sign, pattern in _CURRENCIES.items()}
_SIGN = r"(?:\b[A-Z]{1,2})?\p{Sc}|\b(?:USD|CAD|AUD|EUR|GBP|JPY|CNY|INR|CHF)"
_DIGITS = r"\d{1,3}(?:[ \xa0\u202f'\u2019]\d{3})++(?!\d)(?:[.,]\d++)?|\d++(?:[.,]\d++)*+"
_AMOUNT = regex.compile(
    rf"(?:(?P<sign>{_SIGN}) ?)?(?P<digits>{_DIGITS})"
    rf"(?(sign)(?:[kKmM]\b|bn\b)?|(?: ?(?P<sign>{_SIGN})(?! ?\d))?)"
)
_NUMBER = regex.compile(_DIGITS)
_CODE = regex.compile(
    r"(?<![\w-])(?=[A-Z\d-]{5})(?=[\d-]*+[A-Z])(?=[A-Z-]*+\d)[A-Z\d]++(?:-[A-Z\d]++)*+(?<![AP]M)(?!\w)"
)
# Times, decades, ordinals and Asian units change their digits in a faithful translation.
_REWORDED = regex.compile(
    r"(?i) ?[ap]\.?m\b|[:.]\d\d ?[ap]\.?m\b|'?s\b|st\b|nd\b|rd\b|th\b|/7|[ -]h(?:ou)?r| ?(?:lakh|crore)"
)
_ASIAN_UNIT = regex.compile(r"\d ?[万萬亿億千만억]")
_MAX_SPELT_OUT = 12  # Writers spell numbers up to this one as words.


def lost_amounts(source: str, output: str) -> list[Mark]:
    """Return the places in `source` of what `output` lacks. Separators may differ, and so may the order."""
    if not regex.search(r"\d", source):
        return []
    lost = [code.span() for code in _CODE.finditer(source) if code[0] not in output.replace(" ", "")]
    if not _ASIAN_UNIT.search(source + output):
        lost += _changed_numbers(source, output)
    return [Mark(start, end, is_word=True) for start, end in lost]


def _changed_numbers(source: str, output: str) -> Iterator[tuple[int, int]]:
    given, written = _readings(source), _readings(output)
    hours = {str((int(number) + 12) % 24) for number in given if len(number) <= 2}
    has_new_number = any(
        given.isdisjoint(_readings(each)) and hours.isdisjoint(_readings(each))
        for each in _NUMBER.findall(output)
    )
    new_currencies = [
        sign for sign, name in _NAMES.items() if name.search(output) and not name.search(source)
    ]
    for amount in _AMOUNT.finditer(source):
        value, parts = _value(amount["digits"]), _parts(amount["digits"])
        # A date's parts may change places, and a time's minutes follow another separator.
        is_kept = value in written or (not amount["sign"] and len(parts) > 1 and {*parts} <= written)
        if sign := amount["sign"]:
            name = next((name for name in _NAMES.values() if name.search(sign)), None)
            is_lost = not is_kept or not (name.search(output) if name else sign[-1] in output)
        elif word := _currency_word(source, amount.end()) if new_currencies else 0:
            yield amount.start(), word
            continue
        elif _REWORDED.match(source, amount.end()) or source[amount.start() - 3 : amount.start()] == "24/":
            continue
        else:
            is_small = value.isdigit() and len(value) <= 2 and int(value) <= _MAX_SPELT_OUT
            is_lost = not is_kept and (
                not is_small or (has_new_number and str(int(value) + 12) not in written)
            )
        if is_lost:
            yield amount.span()


def _currency_word(source: str, start: int) -> int:
    """Return the end of the name of a currency that follows a number, or 0."""
    word = regex.match(r" \p{L}+", source, pos=start)
    return word.end() if word and any(name.match(word[0], 1) for name in _NAMES.values()) else 0


def _readings(text: str) -> set[str]:
    """Return each number's value, and that of each of its parts, in case they are numbers of their own."""
    return {each for digits in _NUMBER.findall(text) for each in (_value(digits), *_parts(digits))}


def _parts(digits: str) -> list[str]:
    return [_value(part) for part in regex.findall(r"\d+", digits)]


def _value(digits: str) -> str:
    """Return `1500.5` for `1,500.50` and `1.500,5`. A separator before three digits groups thousands."""
    *groups, last = (
        "".join(str(unicodedata.digit(each)) for each in part) for part in regex.findall(r"\d+", digits)
    )
    whole, fraction = (
        ("".join(groups), last.rstrip("0")) if groups and len(last) != 3 else ("".join(groups) + last, "")
    )
    return (whole.lstrip("0") or "0") + f".{fraction}" * bool(fraction)
