"""DeepL's API for text: translation, languages and usage."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from msgspec import Meta, Struct
from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.serving.body import read_body, require_inputs
from blockdraft.serving.errors import ApiError
from blockdraft.serving.exchange import Endpoint
from blockdraft.serving.fields import Neutral, form_fields, json_fields, separated, typed, without_neutral
from blockdraft.serving.protocol import CompletionRequest, plain_request
from blockdraft.serving.protocols.adapter import Adapter, Part, Usage
from blockdraft.serving.service import Service
from blockdraft.text.documents import Markup, Reader, escape_markup
from blockdraft.text.language_codes import Code, Tag

# How the paths of DeepL start, served or not. KServe has the rest of /v2.
PATHS = ("/v2/translate", "/v2/languages", "/v2/usage", "/v2/glossar", "/v2/document", "/v2/write", "/v3/")

_NEUTRAL: Neutral = {
    "context": (),
    "custom_instructions": ([],),
    "glossary_id": (),
    "glossary_ids": ([],),
    "style_id": (),
    "translation_memory_id": (),
    "translation_memory_threshold": (),
    "formality": ("default", "prefer_more", "prefer_less"),
    "model_type": ("latency_optimized", "prefer_quality_optimized"),
    # These are our own fields. A text has one translation, and the languages choose the task.
    **dict.fromkeys(("n", "num_hypotheses", "task", "prefix"), ()),
}
# The last is an old place for the key, which is checked before the body is read.
_WITHOUT_EFFECT = ("preserve_formatting", "tag_handling_version", "enable_beta_languages", "auth_key")
_TEXTS = ("text", "source_lang", "target_lang", "target_prefix")  # even if they spell a number
_VARIANTS = {"EN": ("EN-GB", "EN-US"), "PT": ("PT-BR", "PT-PT")}  # DeepL's clients refuse these bare targets
_NO_LIMIT = 10**12  # DeepL's value for no limit
_UNDETERMINED = "und"


class _Translate(Struct):
    """DeepL's own fields. Any other is read as a field of our request."""

    text: str | Annotated[list[str], Meta(min_length=1)]
    target_lang: Code
    source_lang: Code | None = None
    split_sentences: bool | Literal[0, 1, "nonewlines"] | None = None
    show_billed_characters: bool | Literal[0, 1] = False
    tag_handling: Literal["xml", "html"] | None = None
    outline_detection: bool | Literal[0, 1] = True
    ignore_tags: str | list[str] = ""
    splitting_tags: str | list[str] = ""
    non_splitting_tags: str | list[str] = ""


def add_routes(app: FastAPI, service: Service) -> None:
    Endpoint(service, DeepLAdapter).add_to(app, "/v2/translate")
    listed = {
        "source": _languages(service.directions.sources, as_targets=False),
        "target": _languages(service.directions.targets, as_targets=True),
    }

    @app.api_route("/v2/languages", methods=["GET", "POST"])
    async def languages(http: requests.Request) -> Response:
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        with service.request_slot():  # Python's client sends `type` in a body, even with GET
            body = await read_body(http, service.settings)
            kind = (await asyncio.to_thread(_fields, http, body)).get("type", "source")
        if kind not in ("source", "target"):
            raise ApiError(400, "There is no such `type`. Choose from: source, target.")
        return JSONResponse(listed[kind])

    @app.api_route("/v2/usage", methods=["GET", "POST"])
    async def usage(http: requests.Request) -> dict[str, int]:
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        billed = service.metrics.registry.get_sample_value("blockdraft_billed_characters_total")
        return {"character_count": int(billed or 0), "character_limit": _NO_LIMIT}


class DeepLAdapter(Adapter):
    scheme = "DeepL-Auth-Key"
    renamed: Mapping[str, str] = {"prompt": "text"}

    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest:
        given = _fields(http, body)
        own, fields = separated(without_neutral(given, _NEUTRAL), _Translate)
        self._texts = [own.text] if isinstance(own.text, str) else own.text
        require_inputs(len(self._texts), self.service.settings, "text")
        chosen = self.service.directions.choose(
            own.source_lang, own.target_lang, ("source_lang", "target_lang")
        )
        self.warnings, self._is_billed = chosen.warnings, own.show_billed_characters
        self._facts = {"detected_source_language": Tag.of(chosen.source or _UNDETERMINED).language.upper()}
        if "model_type" in given:
            self._facts["model_type_used"] = "latency_optimized"
        splitting = own.split_sentences
        if splitting is None:
            splitting = "nonewlines" if own.tag_handling == "html" else 1
        self.reader = Reader(line_breaks="split" if splitting == 1 else "guess")
        if own.tag_handling:
            self.reader = Reader(_markup(own, own.tag_handling), self.reader.line_breaks, escape_markup)
        fields = {name: value for name, value in fields.items() if name not in _WITHOUT_EFFECT}
        if splitting and chosen.source:  # It chooses the rules for sentences, even for a model without codes.
            fields["source_lang"] = chosen.source
        if own.tag_handling:
            fields["protect"] = True
        return plain_request(
            self._texts, fields | chosen.fields | {"split_sentences": bool(splitting), "n": 1}
        )

    def response(self, choices: list[Part], usage: Usage) -> Response:
        translations = []
        for text, choice in zip(self._texts, choices, strict=True):
            translation: dict[str, Any] = self._facts | {"text": choice["text"]}
            if self._is_billed:
                translation["billed_characters"] = len(text)
            if choice.get("warnings"):
                translation["warnings"] = choice["warnings"]
            translations.append(translation)
        self.service.metrics.billed.inc(sum(map(len, self._texts)))
        return JSONResponse({"translations": translations})

    @staticmethod
    def error_response(error: ApiError) -> JSONResponse:
        if error.status == 401:
            return JSONResponse({"message": str(error)}, 403)
        return JSONResponse({"message": str(error)}, error.status, error.headers())


def _fields(http: requests.Request, body: bytes) -> dict[str, Any]:
    """Return the fields that are not blank. The body is JSON or a form, whatever its header says."""
    if http.headers.get("content-type", "").lower().startswith("multipart/"):
        raise ApiError(415, "The body is a multipart form. Send JSON, or a URL-encoded form.")
    is_json = body.lstrip().startswith((b"{", b"["))
    pairs = form_fields(http.scope["query_string"]) + ([] if is_json else form_fields(body))
    texts = [value for name, value in pairs if name == "text"]
    fields = dict(pairs) | ({"text": texts} if texts else {}) | (json_fields(body) if is_json else {})
    return {
        name: value if name in _TEXTS else typed(value)
        for name, value in fields.items()
        if value not in ("", None) or name == "text"
    }


def _markup(own: _Translate, dialect: Literal["xml", "html"]) -> Markup:
    ignored, splitting, non_splitting = (
        frozenset(name.strip() for name in (tags.split(",") if isinstance(tags, str) else tags)) - {""}
        for tags in (own.ignore_tags, own.splitting_tags, own.non_splitting_tags)
    )
    return Markup(dialect, bool(own.outline_detection), ignored, splitting, non_splitting)


def _languages(codes: list[str], *, as_targets: bool) -> list[dict[str, Any]]:
    names: dict[str, str] = {}
    for tag in map(Tag.of, codes):
        code = f"{tag.language}-{tag.script}".removesuffix("-").upper()
        name = f"{tag.name} ({tag.script.title()})" if tag.script else tag.name
        names |= dict.fromkeys(_VARIANTS.get(code, [code]) if as_targets else [code], name)
    formality = {"supports_formality": False} if as_targets else {}
    return [{"language": code, "name": name, **formality} for code, name in sorted(names.items())]
