import openai
import pytest

from blockdraft import Options
from tests.serving.protocols.reference import generated
from tests.tiny import CORPUS

ASKED = [{"role": "user", "content": CORPUS[0]}]


def chat(site, messages=ASKED, **settings):
    return site.client.chat.completions.create(model="bundle", messages=messages, **settings)


def test_the_answer_is_the_librarys_with_usage_and_a_reason(site):
    idle = {"tools": [], "store": False, "response_format": {"type": "text"}, "presence_penalty": 0}
    done = chat(site, max_completion_tokens=5, metadata={"a": "b"}, stop=None, user="u", **idle)
    [choice] = done.choices
    assert [choice.message.content] == generated(site, CORPUS[0], max_new_tokens=5)
    assert choice.finish_reason == "length"
    assert done.usage.completion_tokens == 5
    openai.types.chat.ChatCompletion.model_validate(done.to_dict())  # This checks the object and the role.


def test_what_clients_send_by_habit_is_answered(site):
    [plain] = generated(site, CORPUS[0])
    [cut] = chat(site, top_p=0.9).choices
    assert cut.message.content == plain
    assert "`top_p` had no effect" in cut.warnings[0]
    assert "`top_p`" not in chat(site, top_p=0.9, temperature=0).to_json()
    beams = site.generator.generate(CORPUS[0], Options(raw=True, num_beams=3, num_hypotheses=3))[0].hypotheses
    assert [choice.message.content for choice in chat(site, n=3).choices] == [beam.text for beam in beams]
    assert [chat(site, max_tokens=4096).choices[0].message.content] == generated(
        site, CORPUS[0], max_new_tokens=1024
    )


def test_every_field_of_openais_client_is_known(site):
    for path, kind, asked in (
        ("/v1/chat/completions", openai.types.chat.completion_create_params, {"messages": ASKED}),
        ("/v1/completions", openai.types.completion_create_params, {"prompt": "Hi."}),
    ):
        fields = dict.fromkeys(kind.CompletionCreateParamsBase.__annotations__, "?")
        assert len(fields) > 15
        for name, value in fields.items():
            assert "unknown field" not in site.http.post(path, json={name: value} | asked).text


def test_the_last_user_message_is_the_input_and_others_give_a_warning(site):
    parts = [{"type": "text", "text": text} for text in CORPUS[1:3]]
    earlier = [{"role": "system", "content": "Be brief."}, *ASKED, {"role": "assistant", "content": None}]
    [choice] = chat(site, [*earlier, {"role": "user", "content": parts, "name": "Ana"}]).choices
    assert [choice.message.content] == generated(site, "\n".join(CORPUS[1:3]))
    assert "other `messages` had no effect" in choice.warnings[0]
    assert "`messages`" not in chat(site).to_json()


def test_a_stream_gives_the_role_then_text_then_the_reason(site):
    *chunks, last = chat(site, stream=True, stream_options={"include_usage": True})
    first, *middle, end = (chunk.choices[0] for chunk in chunks)
    assert first.delta.role == "assistant"
    assert not any(part.delta.role or part.finish_reason for part in middle)
    assert end.delta.content is None
    assert end.finish_reason == "length"
    assert ["".join(part.delta.content for part in middle)] == generated(site, CORPUS[0])
    assert len({chunk.id for chunk in chunks}) == 1
    assert last.usage == chat(site).usage
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())


def test_samples_with_logprobs_are_the_same_whole_and_streamed(site):
    settings = {"temperature": 2, "seed": 3}
    [result] = site.generator.generate(
        CORPUS[0], Options(raw=True, num_hypotheses=2, logprobs=True, **settings)
    )
    settings |= {"n": 2, "logprobs": True, "top_logprobs": 2}
    with site.client.chat.completions.stream(model="bundle", messages=ASKED, **settings) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for done in (chat(site, **settings), streamed):
        for choice, expected in zip(done.choices, result.hypotheses, strict=True):
            tokens = choice.logprobs.content
            assert choice.message.content == expected.text
            assert [token.logprob for token in tokens] == pytest.approx(expected.token_logprobs, abs=1e-4)
            assert max(len(token.top_logprobs) for token in tokens) == 2
            assert all(token.top_logprobs[0].logprob >= token.logprob for token in tokens)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"frequency_penalty": 1},
        {"top_logprobs": 2},
        {"top_logprobs": 20, "logprobs": True},
        {"max_completion_tokens": 99999},
        {"prompt": "Hello."},
        {"colour": "red"},
        {"messages": []},
        {"messages": [{"role": "system", "content": "Hello."}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        {"messages": [{"role": "user", "content": "word " * 600}]},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(site, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(site, extra_body=fields)
    assert caught.value.param == next(iter(fields))
