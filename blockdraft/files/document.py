"""HTML, Markdown and subtitles. The whole file is one input, and its output is the same file, translated."""

import codecs
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import regex

from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile
from blockdraft.files.layout import Layout, OneText, Record, with_warning
from blockdraft.files.lines import Lines
from blockdraft.results import Result
from blockdraft.text.documents import HTML, Mark, Reader, Segment
from blockdraft.text.documents.markdown import MARKDOWN, with_source_structure
from blockdraft.text.documents.subtitles import SRT, WEBVTT, has_cues

logger = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 5_000_000  # All of a document's sentences are in memory at once.

_READERS = {"html": HTML, "markdown": MARKDOWN, "srt": SRT, "vtt": WEBVTT}
_BOM = "\ufeff"
_CHARSET = re.compile(rb"""<(?:meta\s[^<>]*charset|\?xml\s[^<>]*encoding)\s*=\s*["']?([\w.:-]+)""", re.I)
_ACCENTED = regex.compile(r"\p{L}[\p{M}\u1160-\u11ff]{1,4}")
_CHARSET_BYTES = 1024  # Browsers look this far for a page's declaration.


class Document(Layout):
    noun = "document"

    def __init__(self, source: InputFile) -> None:
        self.format, self._name = str(source.stated_format), str(source)
        self.reader: Reader = replace(reader := _READERS[self.format], markup=partial(_marks, reader.markup))
        opened = Lines(source)
        if len(content := opened.read_bytes(MAX_DOCUMENT_BYTES + 1)) > MAX_DOCUMENT_BYTES:
            raise FileError(
                f"{source} is over the limit of {MAX_DOCUMENT_BYTES:,} bytes for one document. Split it."
            )
        self._encoding = _with_byte_order(opened.encoding, content)
        if self.format == "html" and opened.is_plain_utf8 and source.encoding is None:
            self._encoding = _declared_encoding(content)
        text = self._decoded(content)
        self._bom, self._text = _BOM * text.startswith(_BOM), text.removeprefix(_BOM)
        if self.format in ("srt", "vtt") and self._text.strip() and not has_cues(self._text):
            raise FileError(
                f"{source} has no subtitle's timing, such as 00:00:01,000 --> 00:00:03,500. "
                "To read it as plain text, give --format text."
            )
        self.records = iter([Record(1, self._text)])

    def for_model(self, *, summarises: bool, splits_sentences: bool) -> Layout:
        """A summary cannot be put in place, so a summariser reads the words alone and writes plain text."""
        return OneText(self._words(), self.noun) if summarises else self

    def place(self, record: Record) -> str:
        return self._name

    def completed(self, record: Record, result: Result) -> Result:
        if self.format != "markdown" or result.error:
            return result
        text, lines = with_source_structure(record.text, result.text)
        for line in reversed(lines):
            warning = f"The translation of line {line:,} would change its formatting, so the source stands."
            result = with_warning(result, warning, "formatting")
        return replace(result, text=text)

    def render(self, record: Record, result: Result, output_field: str) -> str:
        if result.error:
            raise FileError(f"{self._name} failed, so nothing was written: {result.error}")
        return self._bom + result.text

    def encode(self, text: str) -> bytes:
        """Keep the input's encoding. Of the formats, only SRT cannot spell a character by its number."""
        try:
            return text.encode(self._encoding, "strict" if self.format == "srt" else "xmlcharrefreplace")
        except UnicodeEncodeError:
            logger.warning("%s cannot hold the translation, so it is written as UTF-8.", self._encoding)
            return text.encode("utf-8-sig")

    def split_output(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        if whole := b"".join(lines):
            yield whole

    def _decoded(self, content: bytes) -> str:
        try:
            return content.decode(self._encoding)
        except UnicodeDecodeError as error:
            number = content[: error.start].decode(self._encoding, "replace").count("\n") + 1
            raise FileError(
                f"Line {number:,} of {self._name} is not valid {self._encoding.upper()}. "
                "Name the file's --encoding, such as cp1252."
            ) from error

    def _words(self) -> str:
        """Return the text without its markup, in paragraphs."""
        parts, end = [], 0
        for mark in _marks(_READERS[self.format].markup, self._text):
            source = self._text[mark.start : mark.end]
            word = re.sub(r"<[^<>]*>|^!\[.*|`", "", source) * mark.is_word
            parts += [self._text[end : mark.start], "\0" if mark.splits else mark.reads_as or word]
            end = mark.end
        blocks = ("".join(parts) + self._text[end:]).split("\0")
        return "\n\n".join(" ".join(block.split()) for block in blocks if block.strip())


def _marks(markup: Callable[[str], list[Mark]] | None, text: str) -> list[Mark]:
    """Add marks that compose accents for the model. The text is left alone, as code must keep its bytes."""
    whole = Segment(text, markup(text) if markup else ())
    accents = (
        Mark(*found.span(), reads_as=composed)
        for found in _ACCENTED.finditer(whole.blanked())
        if (composed := unicodedata.normalize("NFC", found[0])) != found[0]
    )
    return list(whole.with_marks(accents).marks)


def _with_byte_order(encoding: str, content: bytes) -> str:
    """Return a codec that leaves a byte order mark in the text, so that it is written back as it was."""
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-le" if content.startswith(codecs.BOM_LE) else f"{encoding}-be"
    return encoding.removesuffix("-sig")


def _declared_encoding(content: bytes) -> str:
    """A browser reads the output as the page declares, unless the page has since been saved as UTF-8."""
    with suppress(UnicodeDecodeError):
        if not content.decode().isascii():
            return "utf-8"
    with suppress(LookupError, UnicodeError):
        if (found := _CHARSET.search(content, 0, _CHARSET_BYTES)) and (name := found[1].decode()):
            # Browsers take Latin-1 for the Windows code page that has quotes and dashes in its unused range.
            if codecs.lookup(name).name == "iso8859-1" and re.search(rb"[\x80-\x9f]", content):
                return "cp1252"
            if "<".encode(name) == b"<":
                return name
    return "utf-8"
