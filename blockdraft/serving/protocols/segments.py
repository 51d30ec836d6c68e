"""A text, cut where a DeepL client says that no sentence goes on, and put together again."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from blockdraft.serving.protocols.markup import Token
from blockdraft.text.sentences import has_words

_LINE_BREAKS = re.compile(r"([\r\n]+)")
_STAND_IN = re.compile(r"<kept-\w{16}/>")  # random, so that no text holds it by chance


class Segments:
    def __init__(
        self, tokens: Iterable[Token], *, at_lines: bool, on_source: Callable[[], None] = lambda: None
    ) -> None:
        """`on_source` may raise, to refuse a text before all of it has been cut."""
        self.sources: list[str] = []  # for the model, which must protect their tags
        self._gaps: list[list[str]] = [[]]  # what passes through before each source, and after the last
        self._kept: dict[str, str] = {}  # by the empty tag that stands in for it
        for _, group in groupby(_cut_at_lines(tokens) if at_lines else tokens, _is_break):
            run = list(group)
            if any(token.kind == "text" and has_words(token.text) for token in run):
                on_source()
                before, source, after = (text := "".join(map(self._shown, run))).partition(text.strip())
                self.sources.append(source)
                self._gaps[-1].append(before)
                self._gaps.append([after])
            else:
                self._gaps[-1] += (token.text for token in run)

    def joined(self, outputs: list[str]) -> str:
        """With an output in place of each source."""
        text = "".join("".join(gap) + output for gap, output in zip(self._gaps, [*outputs, ""], strict=True))
        return _STAND_IN.sub(lambda tag: self._kept.get(tag[0], tag[0]), text)

    def _shown(self, token: Token) -> str:
        if token.kind != "kept":
            return token.text
        self._kept[stand_in := f"<kept-{secrets.token_hex(8)}/>"] = token.text
        return stand_in


def _cut_at_lines(tokens: Iterable[Token]) -> Iterator[Token]:
    for token in tokens:
        if token.kind == "text":
            for index, text in enumerate(_LINE_BREAKS.split(token.text)):
                yield Token(text, "break" if index % 2 else "text")
        else:
            yield token


def _is_break(token: Token) -> bool:
    return token.kind == "break"
