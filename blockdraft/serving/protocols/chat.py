"""OpenAI's chat completions. The model has no turns, so its input is the last user message."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from msgspec import Meta, Struct
from starlette import requests
from starlette.responses import Response

from blockdraft.serving.errors import ApiError
from blockdraft.serving.fields import Neutral, json_fields, separated, without_neutral
from blockdraft.serving.protocol import CompletionRequest, to_request
from blockdraft.serving.protocols.adapter import Part, Usage, remarks
from blockdraft.serving.protocols.completions import CompletionsAdapter
from blockdraft.serving.service import Service
from blockdraft.serving.text_exchange import TextExchange

_NEUTRAL: Neutral = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_OTHER_MESSAGES = "The model reads the last user message alone. The other `messages` had no effect."


class _ContentPart(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_ContentPart] | None = None


class _Chat(Struct):
    messages: list[_Message]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0)] = 0


def add_routes(app: FastAPI, service: Service) -> None:
    TextExchange.add_route(app, "/v1/chat/completions", service, ChatAdapter)


class ChatAdapter(CompletionsAdapter):
    protocol = "chat"
    id_prefix, whole_object, streamed_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    renamed: Mapping[str, str] = {"prompt": "messages", "logprobs": "top_logprobs"}

    def parse(self, http: requests.Request, body: bytes) -> CompletionRequest:
        chat, fields = separated(without_neutral(json_fields(body), _NEUTRAL), _Chat)
        self._alternatives, self._begun = chat.top_logprobs, set[int]()
        if chat.max_completion_tokens:
            fields["max_tokens"] = chat.max_completion_tokens
            self.renamed = {**self.renamed, "max_tokens": "max_completion_tokens"}
        if chat.top_logprobs and not chat.logprobs:
            raise ApiError(400, "`top_logprobs` adds to `logprobs`. Set that to true.", "top_logprobs")
        if len(chat.messages) > 1:
            self.warnings.append(_OTHER_MESSAGES)
        logprobs = chat.top_logprobs if chat.logprobs else chat.logprobs
        return self.with_model(to_request(fields | {"prompt": _input(chat.messages), "logprobs": logprobs}))

    def response(self, choices: list[Part], usage: Usage) -> Response:
        return super().response(
            [
                self._choice(
                    choice, message={"role": "assistant", "content": choice["text"], "refusal": None}
                )
                for choice in choices
            ],
            usage,
        )

    def events(self, part: Part) -> Iterator[dict[str, Any]]:
        """The role comes first and the reason last, each in an event without text, as clients expect."""
        bare = {"index": part["index"], "logprobs": None, "finish_reason": None}
        if part["index"] not in self._begun:
            self._begun.add(part["index"])
            yield from super().events(self._choice(bare, delta={"role": "assistant", "content": ""}))
        middle = bare | {"logprobs": part["logprobs"]} if part["finish_reason"] else part
        if part["text"] or part["logprobs"]:
            yield from super().events(self._choice(middle, delta={"content": part["text"]}))
        if part["finish_reason"]:
            yield from super().events(self._choice(part | {"logprobs": None}, delta={}))

    def _choice(self, part: Part, **content: dict[str, Any]) -> Part:
        logprobs = part["logprobs"] and {"content": self._tokens(part["logprobs"]), "refusal": None}
        ending = {"logprobs": logprobs, "finish_reason": part["finish_reason"]}
        return {"index": part["index"]} | content | ending | remarks(part)

    def _tokens(self, logprobs: dict[str, list[Any]]) -> list[dict[str, Any]]:
        rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return [
            _token(text, logprob)
            | {"top_logprobs": [_token(*other) for other in top.items()][: self._alternatives]}
            for text, logprob, top in rows
        ]


def _input(messages: list[_Message]) -> str:
    content = next((message.content for message in reversed(messages) if message.role == "user"), None)
    if content is None:
        raise ApiError(400, "`messages` has no text from the role `user`. Send the input as one.", "messages")
    if isinstance(content, str):
        return content
    if other := next((part for part in content if part.type != "text"), None):
        cause = f"`messages` has content of type {other.type[:40]!r}, and this model reads text alone"
        raise ApiError(400, f"{cause}. Leave it out.", "messages")
    return "\n".join(part.text for part in content)


def _token(text: str, logprob: float) -> dict[str, Any]:
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}
