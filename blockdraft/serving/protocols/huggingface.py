"""Hugging Face's inference API for translation and summarisation, as an Inference Endpoint serves it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from msgspec import Meta, Struct, field
from starlette import requests
from starlette.responses import JSONResponse, Response

from blockdraft.bundle.tasks import task_view
from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import (
    Neutral,
    converted,
    form_fields,
    json_fields,
    separated,
    typed,
    without_neutral,
)
from blockdraft.serving.protocol import CompletionRequest, plain_request
from blockdraft.serving.protocols.adapter import Part, TextAdapter, Usage, remarks
from blockdraft.serving.service import Service
from blockdraft.serving.text_exchange import TextExchange
from blockdraft.text.language_codes import Code

_RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
    "source_lang": "src_lang",
    "target_lang": "tgt_lang",
    "truncate": "truncation",
}
_NEUTRAL: Neutral = {
    **dict.fromkeys(("details", "decoder_input_details", "return_full_text", "return_tensors"), (False,)),
    "return_text": (True,),
    "watermark": (False,),
}
_LANGUAGE_FIELDS = ("src_lang", "tgt_lang")
_SAMPLING = ("temperature", "top_k", "top_p")


class _Body(Struct, forbid_unknown_fields=True):
    inputs: str | Annotated[list[str], Meta(min_length=1)]
    parameters: dict[str, Any] | None = None
    options: dict[str, Any] | None = None  # These concern the Hub's cache and cold starts, and are ignored.
    stream: Literal[False] | None = None


class _Nested(Struct):
    generate_parameters: dict[str, Any] = field(default_factory=dict)


class _Parameters(Struct):
    """The parameters that `transformers` spells or means differently. Any other is a field of ours."""

    model: str | None = None  # This is our own, and the path may name the model instead.
    src_lang: Code | None = None
    tgt_lang: Code | None = None
    truncation: bool | Literal["do_not_truncate", "longest_first", "only_first"] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_length: Annotated[int, Meta(ge=2)] | None = None  # these two count the decoder's start token
    min_length: Annotated[int, Meta(ge=0)] | None = None
    num_return_sequences: int | None = None
    do_sample: bool | None = None
    use_cache: bool | None = None  # This and the next change no output.
    wait_for_model: bool | None = None
    clean_up_tokenization_spaces: bool | None = None


def add_routes(app: FastAPI, service: Service) -> None:
    for path in ("/", "/models/{name:path}"):
        TextExchange.add_route(app, path, service, HuggingFaceAdapter)


class HuggingFaceAdapter(TextAdapter):
    protocol = "huggingface"
    renamed: Mapping[str, str] = {"prompt": "inputs", **_RENAMED}

    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest:
        message = converted(json_fields(body), _Body)
        texts = [message.inputs] if isinstance(message.inputs, str) else message.inputs
        nested, outer = separated(message.parameters or {}, _Nested)
        given = typed(form_fields(http.scope["query_string"])) | outer | nested.generate_parameters
        own, fields = separated(without_neutral(given, _NEUTRAL), _Parameters)
        name = http.path_params.get("name", own.model)
        self.model, own.src_lang = self.models.choose(
            name, own.src_lang, own.tgt_lang, texts, _LANGUAGE_FIELDS
        )
        cleans = self.model.generator.bundle.manifest.text.clean_up_spaces
        without_neutral(given, {"clean_up_tokenization_spaces": (cleans,)})
        self._is_batch, self._names_language = isinstance(message.inputs, list), bool(own.tgt_lang)
        ours = {
            "n": own.num_return_sequences,
            "truncate": own.truncation and own.truncation != "do_not_truncate",
            "max_tokens": self._length("max", own.max_new_tokens, own.max_length),
            "min_tokens": self._length("min", own.min_new_tokens, own.min_length),
        }
        fields = self._with_sampling(fields, own.do_sample) | self._languages(own, fields)
        return plain_request(
            texts,
            fields | {name: value for name, value in ours.items() if value is not None},
        )

    def response(self, choices: list[Part], usage: Usage) -> Response:
        keys = self._keys()
        outputs = [dict.fromkeys(keys, choice["text"]) | remarks(choice) for choice in choices]
        each = len(outputs) // len(self.request.prompts)
        if self._is_batch and each > 1:
            return JSONResponse([outputs[start : start + each] for start in range(0, len(outputs), each)])
        return JSONResponse(outputs)

    def _length(self, end: str, new_tokens: int | None, length: int | None) -> int | None:
        if new_tokens is not None or length is None:
            return new_tokens
        self.renamed = {**self.renamed, f"{end}_tokens": f"{end}_length"}
        return max(length - 1, 0)

    def _with_sampling(self, fields: dict[str, Any], do_sample: bool | None) -> dict[str, Any]:
        """As in `transformers`, a temperature alone does not start sampling."""
        server = self.model.options
        if server.samples if do_sample is None else do_sample:
            return {"temperature": server.temperature or 1.0} | fields if do_sample else fields
        if unused := [f"`{name}`" for name in _SAMPLING if name in fields]:
            self.warnings.append(f"{' and '.join(unused)} had no effect. Set `do_sample` to true to sample.")
        return fields | dict.fromkeys(_SAMPLING) | {"temperature": 0}

    def _languages(self, own: _Parameters, fields: dict[str, Any]) -> dict[str, str]:
        if own.tgt_lang is None:
            if own.src_lang is not None:
                raise ApiError(400, "`src_lang` goes with `tgt_lang`. Give both, or neither.")
            return {}
        if fields.keys() & {"task", "prefix"}:
            raise ApiError(400, "`tgt_lang` chooses the task. Leave it out, or else `task` and `prefix`.")
        chosen = self.model.directions.choose(own.src_lang, own.tgt_lang, _LANGUAGE_FIELDS)
        self.warnings += chosen.warnings
        return chosen.fields

    def _keys(self) -> list[str]:
        """The two tasks' requests look the same, so where the model could do either, both keys are given."""
        names_task = self.request.task is not None or self.request.prefix is not None
        asked = self.request if names_task else self.model.options
        view = task_view(self.model.generator.bundle.manifest, asked.task, asked.prefix)
        # A multilingual model that is given no language may have been tuned to summarise, as mBART often is.
        is_unsure = view.text.languages and not view.purpose.target_language
        if self._names_language or (view.purpose.kind == "translation" and not is_unsure):
            return ["translation_text"]
        return (
            ["summary_text"] if view.purpose.kind == "summarisation" else ["translation_text", "summary_text"]
        )
