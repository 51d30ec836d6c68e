"""DeepL's API for text: translation, languages and usage."""

import asyncio
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from msgspec import Meta, Struct
from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.serving.body import read_body
from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import Neutral, form_fields, json_fields, separated, typed, without_neutral
from blockdraft.serving.limits import require_inputs
from blockdraft.serving.models import Models
from blockdraft.serving.protocol import CompletionRequest, plain_request
from blockdraft.serving.protocols.adapter import LANGUAGE_FIELDS, Part, TextAdapter, Usage
from blockdraft.serving.service import Service
from blockdraft.serving.text_exchange import TextExchange
from blockdraft.text.documents import Markup, Reader, escape_markup
from blockdraft.text.language_codes import Code, Tag

# How the paths of DeepL start, served or not. KServe has the rest of /v2.
PATHS = ("/v2/translate", "/v2/languages", "/v2/usage", "/v2/glossar", "/v2/document", "/v2/write", "/v3/")

_NEUTRAL: Neutral = {
    "custom_instructions": ([],),
    "glossary_id": (),
    "glossary_ids": ([],),
    "style_id": (),
    "translation_memory_id": (),
    "formality": ("default", "prefer_more", "prefer_less"),
    "model_type": ("latency_optimized", "prefer_quality_optimized"),
    # These are our own fields. A text has one translation, and the languages choose the task.
    **dict.fromkeys(("n", "num_hypotheses", "task", "prefix"), ()),
}
# The last is an old place for the key, which is checked before the body is read.
_WITHOUT_EFFECT = (
    *("context", "preserve_formatting", "tag_handling_version", "translation_memory_threshold"),
    *("enable_beta_languages", "auth_key"),
)
_NO_CONTEXT = "The model reads each text alone, so `context` had no effect."
_RESOURCES = (
    *("translate_text", "translate_document", "voice", "write", "glossary", "style_rules"),
    "translation_memory",
)
_VARIANTS = {"en": ("en-GB", "en-US"), "pt": ("pt-BR", "pt-PT")}  # DeepL's clients refuse these bare targets
_NO_LIMIT = 10**12  # DeepL's value for no limit
_UNDETERMINED = "und"


class _Translate(Struct):
    """DeepL's own fields. Any other is read as a field of our request."""

    text: str | Annotated[list[str], Meta(min_length=1)]
    target_lang: Code
    source_lang: Code | None = None
    model: str | None = None  # This is our own, for where several models have the pair.
    split_sentences: bool | Literal[0, 1, "nonewlines"] | None = None
    show_billed_characters: bool | Literal[0, 1] = False
    tag_handling: Literal["xml", "html"] | None = None
    outline_detection: bool | Literal[0, 1] = True
    ignore_tags: str | list[str] = ""
    splitting_tags: str | list[str] = ""
    non_splitting_tags: str | list[str] = ""


def add_routes(app: FastAPI, service: Service) -> None:
    TextExchange.add_route(app, "/v2/translate", service, DeepLAdapter)

    @app.api_route("/v2/languages", methods=["GET", "POST"])
    async def languages(http: requests.Request) -> Response:
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        with service.request_slot():  # Python's client sends `type` in a body, even with GET.
            body = await read_body(http, service.settings)
            kind = (await asyncio.to_thread(_fields, http, body, 0)).get("type", "source")
        if kind not in ("source", "target"):
            raise ApiError(400, "There is no such `type`. Choose from: source, target.")
        formality = {"supports_formality": False} if kind == "target" else {}
        names = await asyncio.to_thread(_languages, service.models, as_targets=kind == "target")
        return JSONResponse([{"language": code.upper(), "name": names[code], **formality} for code in names])

    @app.get("/v3/languages")
    def languages_of_resource(http: requests.Request, resource: str = "") -> list[dict[str, Any]]:
        """A client asks about glossaries and the like too, and takes an empty list to mean none."""
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        if resource not in _RESOURCES:
            raise ApiError(400, f"There is no such `resource`. Choose from: {', '.join(_RESOURCES)}.")
        sources, targets = (_languages(service.models, as_targets=side) for side in (False, True))
        return [
            {
                "lang": code,
                "name": name,
                "usable_as_source": code in sources,
                "usable_as_target": code in targets
                or any(each in targets for each in _VARIANTS.get(code, ())),
                "status": "stable",
                "features": {"tag_handling": {"status": "stable"}},
            }
            for code, name in sorted((sources | targets).items())
            if resource == "translate_text"
        ]

    @app.get("/v3/languages/resources")
    async def resources(http: requests.Request) -> list[dict[str, Any]]:
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        tags = {"name": "tag_handling", "needs_source_support": True, "needs_target_support": True}
        return [{"name": "translate_text", "features": [tags]}]

    @app.get("/v2/glossary-language-pairs")
    async def glossary_pairs(http: requests.Request) -> dict[str, list[Any]]:
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        return {"supported_languages": []}

    @app.api_route("/v2/usage", methods=["GET", "POST"])
    async def usage(http: requests.Request) -> dict[str, int]:
        service.authorise(http.headers.get("authorization"), DeepLAdapter.scheme)
        sample, name = service.metrics.registry.get_sample_value, "blockdraft_billed_characters_total"
        billed = (sample(name, {"model": model.name}) or 0 for model in service.models)
        return {"character_count": int(sum(billed)), "character_limit": _NO_LIMIT}


class DeepLAdapter(TextAdapter):
    protocol = "deepl"
    scheme = "DeepL-Auth-Key"
    renamed: Mapping[str, str] = {"prompt": "text"}

    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest:
        given = _fields(http, body, self.service.settings.max_inputs)
        own, fields = separated(without_neutral(given, _NEUTRAL), _Translate)
        self._texts = [own.text] if isinstance(own.text, str) else own.text
        require_inputs(len(self._texts), self.service.settings, "text")
        asked = own.model, own.source_lang, own.target_lang
        self.model, source = self.models.choose(*asked, self._texts, LANGUAGE_FIELDS)
        chosen = self.model.directions.choose(source, own.target_lang, LANGUAGE_FIELDS)
        self.warnings = chosen.warnings + [_NO_CONTEXT] * ("context" in given)
        self._is_billed = own.show_billed_characters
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
        self.service.metrics.of(self.model.name).billed.inc(sum(map(len, self._texts)))
        return JSONResponse({"translations": translations})

    @staticmethod
    def error_response(error: ApiError) -> JSONResponse:
        if error.status == 401:
            return JSONResponse({"message": str(error)}, 403)
        return JSONResponse({"message": str(error)}, error.status, error.headers())


def _fields(http: requests.Request, body: bytes, max_texts: int) -> dict[str, Any]:
    """Return the fields that are not blank. The body is JSON or a form, whatever its header says."""
    if http.headers.get("content-type", "").lower().startswith("multipart/"):
        raise ApiError(415, "The body is a multipart form. Send JSON, or a URL-encoded form.")
    is_json = body.lstrip().startswith((b"{", b"["))
    form = b"&".join(filter(None, (http.scope["query_string"], b"" if is_json else body)))
    fields = form_fields(form, max_texts) | (json_fields(body) if is_json else {})
    return typed({name: value for name, value in fields.items() if value not in ("", None) or name == "text"})


def _markup(own: _Translate, dialect: Literal["xml", "html"]) -> Markup:
    ignored, splitting, non_splitting = (
        frozenset(name.strip() for name in (tags if isinstance(tags, str) else ",".join(tags)).split(","))
        - {""}
        for tags in (own.ignore_tags, own.splitting_tags, own.non_splitting_tags)
    )
    return Markup(dialect, bool(own.outline_detection), ignored, splitting, non_splitting)


def _languages(models: Models, *, as_targets: bool) -> dict[str, str]:
    """Map the BCP 47 code of each language that any model reads, or writes, to its name."""
    sides = (model.directions.targets if as_targets else model.directions.sources for model in models)
    names: dict[str, str] = {}
    for tag in map(Tag.of, chain(*sides)):
        code = f"{tag.language}-{tag.script.title()}".removesuffix("-")
        name = f"{tag.name} ({tag.script.title()})" if tag.script else tag.name
        names |= dict.fromkeys(_VARIANTS.get(code, [code]) if as_targets else [code], name)
    return dict(sorted(names.items()))
