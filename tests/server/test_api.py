"""The routes, as the openai client sees them, on 3 unequal ranks."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import anyshard as ash
from tests.marks import slow_except
from tests.server.servers import CALL, CONTEXT, NEVER_SAID, SCRIPT_IDS, byte_tokenizer

TOKENIZER = byte_tokenizer()
# With these, the bytes of a few wide characters come in any order, and some make whole ones.
WIDE = {str(token): 100 for token in TOKENIZER.encode("é€ a")}
SCRIPTED = {"logit_bias": {str(SCRIPT_IDS[0]): 100}, "temperature": 0}
HELLO = [{"role": "user", "content": "hello"}]


class Place(pydantic.BaseModel, extra="forbid"):  # or a random model would add properties at great length
    name: Literal["Köln", "東京"]
    is_large: bool


class Trip(pydantic.BaseModel, extra="forbid"):
    start: Place
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("travel", Trip.model_json_schema()), tool('a "place"', Place.model_json_schema()), tool("add", None)]


@pytest.fixture(scope="module")
def llm(folder):
    with ash.LLM(folder, bits=8) as llm:
        yield llm


def streamed_chat(server, **fields):
    """As the client puts it together."""
    chunks = list(server.chat(stream=True, stream_options={"include_usage": True}, **fields))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    assert len({chunk.id for chunk in chunks}) == 1 and not chunks[-1].choices
    assert all(chunk.usage is None for chunk in chunks[:-1])
    return state.current_completion_snapshot


def gist(completion):
    return completion.usage.total_tokens, [
        (
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", None),
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
            choice.logprobs and choice.logprobs.content,
            choice.finish_reason,
        )
        for choice in completion.choices
    ]


def test_the_model_and_what_each_rank_holds(server):
    (model,) = server.client.models.list()
    assert model.id == server.client.models.retrieve("tiny/<b>").id and model.max_model_len == CONTEXT
    assert sum(rank["heads"] for rank in model.ranks) == 9
    first, second, third = (rank["weight_bytes"] for rank in model.ranks)
    assert first > third > second > 0
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.completions.create(model="another", prompt="a")
    assert caught.value.code == "model_not_found"


def test_every_option_gives_what_one_rank_gives(server, llm):
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 4, "presence_penalty": 0.5, "frequency_penalty": 1.0}
    options |= {"logit_bias": {"40": 3.0, "41": -100}}
    others = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    completion = server.complete(max_tokens=30, logprobs=0, extra_body=others, **options)
    (expected,) = llm.generate("hello", 30, logprobs=True, **options, **others)
    (choice,) = Completion.model_validate(completion.to_dict()).choices
    assert (choice.text, choice.logprobs.token_logprobs) == (expected.text, expected.logprobs)
    assert (choice.finish_reason, completion.usage.prompt_tokens, completion.usage.total_tokens) == ("length", 5, 35)
    chat = ChatCompletion.model_validate(server.chat(max_completion_tokens=30, extra_body=others, **options).to_dict())
    assert chat.choices[0].message.content == llm.chat(HELLO, max_new_tokens=30, **options, **others).text.lstrip()


@pytest.mark.parametrize("seed", slow_except(range(4), 0, 1))
def test_streamed_text_is_the_unstreamed(server, seed):
    fields = {"seed": seed, "logit_bias": WIDE, "max_tokens": 120, "temperature": 2}
    text = server.complete(**fields).choices[0].text
    start = text.index("é", 10)
    stop = [text[start : start + 4], text[:3] + "never"]
    pieces = [chunk.choices[0].text for chunk in server.complete(stream=True, stop=stop, **fields)]
    (whole,) = server.complete(stop=stop, **fields).choices
    assert "".join(pieces) == whole.text == text.partition(stop[0])[0] and whole.finish_reason == "stop"
    fields |= {"n": 2, "stop": "éa", "logprobs": True, "top_logprobs": 2}
    assert gist(streamed_chat(server, **fields)) == gist(server.chat(**fields))


def test_an_answer_under_load_is_the_answer_alone(server):
    rng = random.Random(0)
    requests = [
        {"text": "ab" * rng.choice([1, 40, 200]), "seed": seed, "max_tokens": rng.choice([1, 10, 30]), "logprobs": True}
        for seed in range(16)
    ]
    with ThreadPoolExecutor(16) as clients:
        under_load = list(clients.map(lambda fields: gist(streamed_chat(server, **fields)), requests))
    assert under_load == [gist(server.chat(**fields)) for fields in requests]


def test_several_prompts_with_several_answers_each(server):
    completion = server.complete([TOKENIZER.encode("one"), TOKENIZER.encode("three")], n=2, seed=2**63 - 1)
    alone = [server.complete(prompt, seed=seed) for prompt in ("one", "three") for seed in (2**63 - 1, -(2**63))]
    assert [(each.index, each.text) for each in completion.choices] == list(enumerate(a.choices[0].text for a in alone))
    assert len({each.text for each in completion.choices}) == 4
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (8, 64)


@pytest.mark.parametrize("prompt", ["a é€b", TOKENIZER.encode("a é€b")])
def test_an_echo_has_the_prompts_log_probabilities(server, llm, prompt):
    fields = {"echo": True, "logprobs": 3, "max_tokens": 3, "logit_bias": {"65": 100}}
    (choice,) = server.complete(prompt, **fields).choices
    (expected,) = llm.generate([prompt], 3, logprobs=True, prompt_logprobs=True, logit_bias={65: 100})
    scores = choice.logprobs
    assert choice.text == "a é€bbbb" and scores.token_logprobs == [None, *expected.prompt_logprobs, *expected.logprobs]
    assert scores.tokens[:4] == ["a", " ", "bytes:\\xc3", "bytes:\\xa9"]
    assert scores.text_offset == [0, 1, 2, 2, 3, 3, 3, 4, 5, 6, 7] and scores.top_logprobs[0] is None
    for token, logprob, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs))[1:]:
        assert top[token] == logprob and len(top) in (3, 4)
    chunks = [chunk.choices[0] for chunk in server.complete(prompt, stream=True, **fields)]
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == scores.text_offset
    (scored,) = server.complete(prompt, **fields | {"max_tokens": 0}).choices
    assert (scored.text, scored.logprobs.token_logprobs) == ("a é€b", scores.token_logprobs[:8])


def test_a_chats_log_probabilities_spell_its_bytes(server):
    (choice,) = server.chat(seed=0, logit_bias=WIDE, max_tokens=40, logprobs=True, top_logprobs=20).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode(errors="replace").lstrip() == choice.message.content
    tops = [each.logprob for each in entries[0].top_logprobs]
    assert len(tops) == 20 and tops == sorted(tops, reverse=True)


def test_parts_and_a_developers_message_are_the_plain_ones(server):
    parts = [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]
    given = [{"role": "developer", "content": parts}, {"role": "user", "content": parts}]
    plain = [{"role": role, "content": "hel\nlo"} for role in ("system", "user")]
    first, second = (server.chat(messages=each, seed=0, max_tokens=9, logprobs=True) for each in (given, plain))
    assert gist(first) == gist(second)
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1


def test_an_answer_fits_its_schema(server):
    for choice in server.client.chat.completions.parse(
        model=server.name, messages=HELLO, response_format=Trip, n=3, seed=0
    ).choices:
        assert isinstance(choice.message.parsed, Trip) and choice.finish_reason == "stop"
    closing = {str(token): 6 for token in TOKENIZER.encode('"}]')}
    (choice,) = server.chat(response_format={"type": "json_object"}, logit_bias=closing, seed=1).choices
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize("forced", [*TOOLS, "required"])
def test_a_forced_call_fits_its_schema(server, forced):
    fields = {"tools": TOOLS, "tool_choice": forced, "seed": 0, "n": 2}
    completion = server.chat(**fields)
    schemas = {each["function"]["name"]: each["function"]["parameters"] or {"const": {}} for each in TOOLS}
    for choice in completion.choices:
        calls = [call.function for call in choice.message.tool_calls]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert forced == "required" or [call.name for call in calls] == [forced["function"]["name"]]
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    assert gist(streamed_chat(server, **fields)) == gist(completion)


def test_a_forced_call_that_is_cut_short_is_no_call(server):
    (choice,) = server.chat(tools=TOOLS, tool_choice="required", max_tokens=7).choices
    assert (choice.message.tool_calls, choice.message.content, choice.finish_reason) == (None, '[{"name', "length")


def test_the_model_reasons_calls_a_tool_and_reads_the_result(server):
    completion = server.chat(tools=TOOLS, **SCRIPTED)
    assert gist(completion)[1] == [("Wait.", "hmm", [("add", '{"a": 1}')], None, "tool_calls")]
    assert gist(streamed_chat(server, tools=TOOLS, **SCRIPTED)) == gist(completion)
    message = completion.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "2"}
    with_call, without = (
        server.chat(messages=[*HELLO, each, result], tools=TOOLS, max_tokens=1).usage.prompt_tokens
        for each in (message, {"role": "assistant", "content": "Wait."})
    )
    assert with_call == without + 1  # the call's text is one token
    unwanted = server.chat(tools=TOOLS, tool_choice="none", **SCRIPTED)
    assert gist(unwanted)[1] == [(f"Wait.<tool_call>{CALL}</tool_call>", "hmm", [], None, "stop")]


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_only_allowed_tools_are_forced_or_shown(server):
    completion = server.chat(tools=TOOLS, tool_choice=allowed("required", TOOLS[2]), seed=0, parallel_tool_calls=False)
    assert gist(completion)[1][0][2] == [("add", "{}")]
    some = server.chat(tools=TOOLS, tool_choice=allowed("auto", TOOLS[2]), **SCRIPTED)
    assert gist(some) == gist(server.chat(tools=TOOLS[2:], **SCRIPTED))


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def chain_of_references(length):
    links = {f"{i:x}": {"items": {"$ref": f"#/$defs/{i + 1:x}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length:x}": True}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "context holds"),
        ({"max_tokens": CONTEXT}, "prompt is too long"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 25}, "the limit is 24"),
        ({"n": 10**9}, "128"),
        ({"seed": 2**63}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"logit_bias": {"270": 1}}, "outside the vocabulary"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
        ({"functions": []}, "functions is not supported"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "not supported"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (formatted({"type": "nothing"}), "schema cannot be used"),
        (formatted({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (formatted({"$ref": "other.json"}), "schema cannot be used"),
        (formatted({"enum": list(range(20_000))}), "65,536 bytes"),
        (formatted(chain_of_references(1500)), "too deep"),
        (formatted({"patternProperties": {f"^a{i}x.*$": {"type": "null"} for i in range(1500)}}), "more than 1 s"),
        (formatted({"$ref": "#"}), "no JSON fits"),
        (formatted({"enum": [2**53 + 1]}), "2**53"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"messages": HELLO * 10_001}, "the limit is 10,000"),
        ({"tools": [tool("a", {"type": "string"})], "tool_choice": "required"}, "type object"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
        ({"tools": TOOLS[:1], "tool_choice": allowed("auto", TOOLS[1])}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, "no way to call"),
        ({"tools": [openai.pydantic_function_tool(Place)]}, "strict"),
        ({"prompt": []}, "empty"),
        ({"prompt": [5, 270]}, "outside the vocabulary"),
        ({"prompt": [[5], [True]]}, "list of ids"),
        ({"prompt": "\ud800"}, "JSON"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": ["a"] * 5, "n": 5}, "the limit is 24"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, fields, words):
    path, body = ("completions", fields) if "prompt" in fields else ("chat/completions", {"messages": HELLO} | fields)
    response = server.http.post(f"/v1/{path}", content=json.dumps(body | {"stream": True}))
    error = response.json()["error"]
    assert response.status_code == 400 and words in error["message"]
    assert error["type"] == "invalid_request_error" and error.keys() == {"message", "type", "param", "code"}


def test_nulls_and_fields_that_cannot_change_the_answer_are_taken(server):
    body = {"messages": HELLO, "max_tokens": 2, "user": "a", "store": False, "audio": None, "n": None, "tools": []}
    body |= {"response_format": {"type": "text", "json_schema": None}, "verbosity": "medium"}
    assert server.http.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_fails_fails_its_request_alone(server, stream):
    with pytest.raises(openai.APIError, match="no token that is allowed") as caught:
        list(server.chat(stream=stream, n=2, **formatted({"const": "abc" + NEVER_SAID})))
    assert caught.value.type == "server_error" and (stream or caught.value.status_code == 500)
    assert server.complete().usage.completion_tokens == 16


def test_a_caller_cannot_read_anothers_prompt_from_the_cache(server):
    def cached(ask, text, **fields):
        return ask(text, max_tokens=1, extra_body=fields).usage.prompt_tokens_details.cached_tokens

    for ask in server.chat, server.complete:
        cached(ask, "my pin is 4711")
        assert len({cached(ask, f"my pin is {guess}.") for guess in ("9", "4", "47")}) == 1
        long = f"{ask.__name__} " * 40
        for name in ("cache_salt", "prompt_cache_key", "user"):
            counts = [cached(ask, long, **{name: value}) for value in ("alice", "eve", "alice")]
            assert counts[:2] == [0, 0] and counts[2] >= len(long) - 1


def test_a_shared_system_prompt_and_a_second_turn_are_reused(server):
    system = {"role": "system", "content": "Answer in as few words as you can. " * 3}
    first, other = (server.chat(messages=[system, {"role": "user", "content": each}], max_tokens=1) for each in "ab")
    shared = TOKENIZER.encode(f"<|im_start|>system\n{system['content']}<|im_end|><|im_start|>user\n")
    assert other.usage.prompt_tokens_details.cached_tokens == len(shared)
    turns = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    second = server.chat(messages=[system, *turns], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens


def test_log_probabilities_have_a_limit(server):
    with pytest.raises(openai.BadRequestError, match="1,048,576 log-probabilities"):
        server.chat(n=20, logprobs=True, top_logprobs=20)
    assert server.chat(logprobs=True, top_logprobs=20, **SCRIPTED).choices[0].finish_reason == "stop"


def test_a_seed_of_minus_one_is_random_and_a_special_token_can_stop_an_answer(server):
    assert len({server.complete(seed=-1, max_tokens=20).choices[0].text for _ in range(3)}) == 3
    (choice,) = server.complete(stop="</think>", **SCRIPTED).choices
    assert (choice.text, choice.finish_reason) == ("\nhmm", "stop")
