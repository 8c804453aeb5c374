"""Every field of the installed SDKs has a decision, and a policy's own decisions stay within bounds."""

import typing

import pydantic
import pytest
import typing_extensions as te
from anthropic import types as anthropic
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai import types as openai
from openai.types import chat, completion_create_params, embedding_create_params, responses
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from partywall.wire.fields.walking import fields_of, objects_in
from partywall.wire.overrides import FieldRules, reason_not_to_pass, request_shape
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Dropped, Kinds, Notes, Refused, ShapeError

# Events of tools that the gateway refuses, and errors, which it writes itself.
NEVER_RELAYED = ("audio", "code_interpreter", "file_search", "web_search", "image_gen", "mcp", "shell", "compaction")
SDK_TYPES = [
    ("chat", "request", chat_params.CompletionCreateParamsStreaming),
    ("chat", "reply", chat.ChatCompletion),
    ("chat", "event", chat.ChatCompletionChunk),
    ("completions", "request", completion_create_params.CompletionCreateParamsStreaming),
    ("completions", "reply", openai.Completion),
    ("embeddings", "request", embedding_create_params.EmbeddingCreateParams),
    ("embeddings", "reply", openai.CreateEmbeddingResponse),
    ("responses", "request", response_create_params.ResponseCreateParamsStreaming),
    ("responses", "reply", responses.Response),
    ("responses", "event", responses.ResponseStreamEvent),
    ("messages", "request", message_create_params.MessageCreateParamsStreaming),
    ("messages", "reply", anthropic.Message),
    ("messages", "event", anthropic.RawMessageStreamEvent),
    ("count_tokens", "request", message_count_tokens_params.MessageCountTokensParams),
]


def leaves(annotation):
    if te.get_origin(annotation) is te.Annotated:
        return leaves(te.get_args(annotation)[0])
    if hasattr(annotation, "__value__"):
        return leaves(annotation.__value__)
    arguments = te.get_args(annotation)
    return [leaf for argument in arguments for leaf in leaves(argument)] if arguments else [annotation]


def fields(kind):
    if te.is_typeddict(kind):
        return typing.get_type_hints(kind)
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    return {}


def undecided(annotation, shape, path=""):
    decisions = {name: decision for each in objects_in(shape) for name, decision in each.items()}
    for kind in leaves(annotation) if decisions else ():
        known = fields(kind)
        tags, kinds = [tag for tag in leaves(known.get("type")) if isinstance(tag, str)], decisions.get("type")
        if isinstance(kinds, Kinds) and tags and not set(tags) & kinds.passed.keys():
            yield from (f"{path}type={tag}" for tag in tags if not kinds.reason_against(tag))
        elif path or not any(tag == "error" or word in tag for tag in tags for word in NEVER_RELAYED):
            for name, inner in known.items():
                yield from undecided(inner, decisions[name], f"{path}{name}.") if name in decisions else [path + name]


@pytest.mark.parametrize(("route", "part", "annotation"), SDK_TYPES, ids=[f"{a} {b}" for a, b, _ in SDK_TYPES])
def test_every_field_of_the_sdks_has_a_decision(route, part, annotation):
    assert sorted(set(undecided(annotation, getattr(DIALECTS[route], f"{part}_shape")))) == []


def test_so_have_anthropics_beta_parameters():
    assert fields(beta_params.MessageCreateParamsStreaming).keys() <= DIALECTS["messages"].request_shape.keys()


def test_the_twin_with_a_field_taken_out_is_noticed():
    shape = DIALECTS["chat"].request_shape | {"stream_options": {"include_usage": bool}}
    assert list(undecided(chat_params.CompletionCreateParamsStreaming, shape)) == ["stream_options.include_obfuscation"]


def rebuilt(body, route="chat", **rules):
    dialect, rules = DIALECTS[route], FieldRules(**rules)
    notes = Notes(rules.unknown)
    request = dialect.rebuild_request(dialect.simple_request("x", 1) | body, request_shape(dialect, rules), notes)
    return request, notes


def test_unknown_fields_are_dropped_and_named_at_any_depth():
    messages = [{"role": "user", "content": [{"type": "text", "text": "x", "new": 1}], "newer": 1}] * 3
    request, notes = rebuilt({"messages": messages, "newest": {"cache_salt": "x"}, "unset": None, "user": "u"})
    assert notes.dropped == ["messages.content.new", "messages.newer", "newest"]
    assert "new" not in repr(request)
    with pytest.raises(ShapeError, match="unknown") as caught:
        rebuilt({"messages": messages}, unknown="refuse")
    assert caught.value.field == "messages[0].content[0].new"


def test_a_policy_passes_drops_and_refuses_by_path():
    body = {"top_a": 1, "chat_template_kwargs": {"style": "a", "other": 1}, "vendor": {"a": 1, "b": 2}, "seed": 1}
    passed = ("top_a", "chat_template_kwargs.style", "vendor.a")
    request, notes = rebuilt(body, passed=passed, dropped=("seed",))
    assert {name: request.get(name) for name in body} == {
        "top_a": 1,
        "chat_template_kwargs": {"style": "a"},
        "vendor": {"a": 1},
        "seed": None,
    }
    assert notes.dropped == ["chat_template_kwargs.other", "vendor.b", "seed"]
    with pytest.raises(ShapeError, match="policy"):
        rebuilt(body, refused=("seed",))


@pytest.mark.parametrize("route", DIALECTS)
def test_no_policy_passes_what_the_gateway_owns_or_reads_on_another_route(route):
    everything = [pair for dialect in DIALECTS.values() for pair in fields_of(dialect.request_shape)]
    owned = {path for path, decision in everything if isinstance(decision, (Dropped, Refused)) and decision.owned}
    own = dict(fields_of(DIALECTS[route].request_shape))
    paths = [*owned, "n", "max_tokens", "max_output_tokens", "prompt", "messages", "tools", "stream"]
    paths += [path.upper() for path in paths] + [f"{path}.part" for path in owned if "." not in path]
    after = dict(fields_of(request_shape(DIALECTS[route], FieldRules(passed=tuple(paths)))))
    assert [path for path in after if path not in own and not path.endswith(".part")] == []
    assert all(after[path] == own[path] for path in owned & own.keys() if isinstance(own[path], (Dropped, Refused)))
    assert all(map(reason_not_to_pass, ("cache_salt", "Id_Slot", "vllm_xargs.x", "messages.content.uuid")))


@pytest.mark.parametrize("path", ["best_of", "use_beam_search", "padding"])
def test_no_policy_passes_what_the_caps_do_not_count(path):
    assert reason_not_to_pass(path)


@pytest.mark.parametrize(
    ("data", "remote"),
    [("UklG", False), ("data:audio/wav;base64,UklG", False), ("https://a.example/b", True), ("file://b", True)],
)
def test_an_address_in_place_of_inline_data_is_remote_media(data, remote):
    sound = {"input_audio": {"data": data}}
    for route, field, part in (
        ("chat", "messages", sound),
        ("chat", "messages", {"file": {"file_data": data}}),
        ("responses", "input", sound),
        ("responses", "input", {"file_data": data}),
    ):
        _, notes = rebuilt({field: [{"role": "user", "content": [part]}]}, route)
        assert ("media" in notes.features, "remote_media" in notes.features) == (True, remote)
