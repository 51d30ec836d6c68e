"""Telling a line break that only wraps a sentence from one that the writer meant."""

import re
from collections.abc import Callable
from itertools import accumulate, pairwise
from unicodedata import east_asian_width

# Whether a sentence ends between two words, the first of which ends in a stop, as "Mr." does too.
StopTest = Callable[[str, str], bool]

CJK = re.compile("[\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]")  # no Hangul
STOP = re.compile(r"[.!?…\u0589؟\u06d4।॥።][^\w\s,;:]{0,4}(?!\S)|[。\uff01\uff1f][^\w\s]{0,4}")

_PARAGRAPH_BREAKS = tuple("\f\x1c\x1d\x1e\u2029")
_WORD = re.compile(r"[^\W_]+")
_WHOLE_LINE = re.compile(r"#{1,6}\s|\||```|~~~")  # Markdown's headings, table rows and fences
_ITEM = re.compile(
    r"[•‣◦▪●・]|(?:[-*+>\u2013]|\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,4})\)|(?:\d{1,3}\.)+|[a-h]\.(?! \w\.))\s"
)
_NUMBER = re.compile(r"(?!1\.)\d+\.\s")  # as in CommonMark, only 1 can start a list in mid-sentence
_GREETING = re.compile(
    r"(?i)(?:hi|hello|hey|dear|good|morning|hallo|liebe|sehr|bonjour|salut|cher|hola).{0,40}$"
)
_SIGN_OFF = re.compile(r"(?i)(?:thx|thanks|cheers|bye|best|(?:\w+ )?regards),?")
_LONG_SPAN = "X" * 16  # The splitter is shown an address or a link in this way.
_LABEL = re.compile(r"\w{1,30}(?: \w{1,30})?[:=]\s")
# Function words. No heading ends in one, and only the start of a sentence gives one a capital.
LINKS = frozenset(
    """a an the of to in on at by for from with and or but that as than is are was were has have had will
    would der die das den dem des ein eine einen einem einer und oder von vom zu zum zur im am mit für
    le la les un une du de et à au aux en dans el los las del una y con por para il di e""".split()  # noqa: SIM905
)
_OPENERS = LINKS | frozenset(
    """it we you he she they this these there our your my i if when what why how please thanks nobody
    do does did can could should let here so also just
       es er sie wir ich je nous vous elle""".split()  # noqa: SIM905
)
_MIN_COLUMNS = 16  # no text is wrapped narrower
_MIN_FILL = 0.9  # of the next line's width; proportional type and wrapping by hand are ragged


def split_at_hard_breaks(text: str, ends_sentence: StopTest) -> list[str]:
    """Return runs of lines, which join to `text`. Every break inside a run is inside a sentence."""
    lines = text.splitlines(keepends=True)
    offsets, cuts = [0, *accumulate(map(len, lines))], [len(text)]
    reaches_stop = False  # whether the run that starts at `following` has the end of a sentence
    is_chat = text.lstrip()[:1].islower()  # Wrapped prose starts with a capital.
    for index in range(len(lines) - 1, 0, -1):
        previous, line, following = lines[index - 2] if index > 1 else "", lines[index - 1], lines[index]
        reaches_stop = reaches_stop or STOP.search(following) is not None
        if _is_layout(line, following):
            is_hard = True
        elif ends_in_stop(line):
            next_word = _WORD.findall(following)[0]
            is_hard = ends_sentence(line.split()[-1], next_word)
        else:
            is_hard = (is_chat and not reaches_stop and not is_unfinished(line)) or not _continues(
                previous.strip(), line.strip(), following, reaches_stop=reaches_stop
            )
        if is_hard:
            cuts.append(offsets[index])
            reaches_stop = False
    return [text[start:end] for start, end in pairwise([0, *reversed(cuts)]) if end]


def ends_in_stop(line: str) -> bool:
    tail = line.rstrip().rstrip(" \xa0»")[-8:]  # French puts a space before its closing quote
    return any(stop.end() == len(tail) for stop in STOP.finditer(tail))


def is_unfinished(line: str) -> bool:
    words = line.rsplit(maxsplit=2)
    return len(words) > 2 and words[-1] in LINKS


def opens_sentence(word: str) -> bool:
    return word.istitle() and word.lower() in _OPENERS


def columns(line: str) -> int:
    return len(line) + (0 if line.isascii() else sum(east_asian_width(char) in "WF" for char in line))


def needed_columns(line: str, following: str) -> int:
    """Return the width that `line` would need to hold the next word too."""
    word = CJK.split(following.split(maxsplit=1)[0], maxsplit=1)[0]
    return columns(line) + 1 + len(word)


def _is_layout(line: str, following: str) -> bool:
    """Tell whether the break is beside a blank line, a rule or a marked heading, or before a list item."""
    if line.endswith(_PARAGRAPH_BREAKS) or not (_WORD.search(line) and _WORD.search(following)):
        return True
    line, following = line.strip(), following.strip()
    if _ITEM.match(following):
        return not (_NUMBER.match(following) and is_unfinished(line) and not _ITEM.match(line))
    return bool(
        _WHOLE_LINE.match(line)
        or _WHOLE_LINE.match(following)
        or (_LABEL.match(line) and _LABEL.match(following))
    )


def _continues(previous: str, line: str, following: str, *, reaches_stop: bool) -> bool:
    """Tell whether `following` continues a line that has no stop at its end."""
    words, next_words = _WORD.findall(line), _WORD.findall(following)
    if (is_item := _ITEM.match(line)) and following[0].isspace():
        return True
    if (not previous and line.endswith(",") and _GREETING.match(line)) or _SIGN_OFF.fullmatch(
        following.strip()
    ):
        return False
    if (first := next_words[0])[0].islower():
        # Short lines with no stop in sight are a list without bullets, or a chat.
        return reaches_stop or is_unfinished(line) or columns(line) >= 2 * _MIN_COLUMNS
    if is_unfinished(line) and (first == "The" or not opens_sentence(first)):  # as in "in The Hague"
        return reaches_stop or columns(line) >= 2 * _MIN_COLUMNS
    if opens_sentence(first) or not reaches_stop or is_item or line.endswith(_LONG_SPAN):
        return False
    # A capital, a digit or a script without case says nothing, so `line` is a heading unless it shows more.
    following = following.strip()
    is_full = columns(line) >= _MIN_COLUMNS and needed_columns(line, following) > _MIN_FILL * columns(
        following
    )
    is_inside = words[0][0].islower() or (STOP.search(line) is not None and not line[0].isdigit())
    if is_inside or (is_full and columns(previous) > _MIN_COLUMNS and not ends_in_stop(previous)):
        return True
    is_title = not any(word[0].islower() and word not in LINKS for word in words) and line != line.lower()
    if line.endswith(":") or (is_title and not CJK.search(line) and not following.isupper()):
        return False
    return is_full or line.endswith((",", "\uff0c", "、"))
