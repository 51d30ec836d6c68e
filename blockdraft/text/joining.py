"""Joining the outputs of an input's segments in order, within the caller's limit on the whole."""

import math
from collections import deque
from dataclasses import replace

from blockdraft.text import notices
from blockdraft.text.decoding import Decoding
from blockdraft.text.output import Output
from blockdraft.text.tokenizer import Tokenizer
from blockdraft.text.wrapping import CJK


class Joiner:
    def __init__(
        self,
        parts: list[Decoding | str],
        tokenizer: Tokenizer,
        limit: int | None,
        rank: int,
        *,
        is_document: bool,
    ) -> None:
        """A document keeps its skeleton even past the limit, so that it still parses."""
        self._parts, self._tokenizer = deque(parts), tokenizer
        self._rank, self._is_document = rank, is_document
        self._unjoined = sum(isinstance(part, Decoding) for part in parts)
        self.room = limit or math.inf  # So many tokens may follow, the final EOS included.
        self.outputs: list[Output] = []  # These are final.
        self.joined: list[Decoding] = []

    @property
    def waiting_for(self) -> Decoding | None:
        return self._parts[0] if self._parts and isinstance(self._parts[0], Decoding) else None

    def advance(self) -> bool:
        """Join the leading parts that are done, and tell whether that was all of them."""
        while self._parts and (isinstance(part := self._parts[0], str) or part.done):
            self._parts.popleft()
            if isinstance(part, str):
                self._add_text(part)
                continue
            self.joined.append(part)
            self._unjoined -= 1
            if part.error is not None:
                self._parts.clear()
            elif self._add_outputs(part.outputs[self._rank]):
                self._respace(part)
            elif self._unjoined:
                self._leave_out_rest()
        return not self._parts

    def _add_text(self, text: str, *warnings: notices.Notice) -> None:
        self.outputs.append(Output.verbatim(text, self._tokenizer, *warnings))

    def _add_outputs(self, outputs: list[Output]) -> bool:
        """Add what fits, and tell whether there is room for more."""
        for output in outputs:
            if len(output.token_ids) - output.uncounted >= self.room:
                output = replace(output.between(0, output.uncounted + int(self.room)), finish_reason="length")
            self.outputs.append(output)
            self.room -= max(len(output.token_ids) - output.uncounted, 0)
            if output.finish_reason == "length" and self.room <= 1:  # A forced EOS has taken the last place.
                return False
        return True

    def _respace(self, joined: Decoding) -> None:
        """Chinese and Japanese put no space between sentences, and other scripts do."""
        if not (self._unjoined and (text := self.outputs[-1].text)):
            return
        was_unspaced, is_unspaced = (bool(CJK.search(each[-2:])) for each in (joined.segment.text, text))
        following = self._parts[0]
        if is_unspaced and not was_unspaced and following == " ":
            self._parts.popleft()
        elif was_unspaced and not is_unspaced and isinstance(following, Decoding):
            self._add_text(" ")

    def _leave_out_rest(self) -> None:
        rest = "".join(part if isinstance(part, str) else part.segment.structure() for part in self._parts)
        self._add_text(rest if self._is_document else "", notices.SENTENCES_LEFT_OUT)
        self._parts.clear()
