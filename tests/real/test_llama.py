"""Real llama.cpp. Only what does not hang on a quiet machine is asserted; the rest is in tools/benchmarks/."""

import json

import anthropic
import openai
import pytest

from tests.support.processes import eventually, partywall, post, write_policy
from tests.support.world import backend, chat, policy, tenant
from tools.fetch import FAST_MODEL, LLAMA_SERVER, WHOLE_MODEL
from tools.servers import ISOLATING, free_port, gateway, llama, llama_replicas, running

pytestmark = pytest.mark.usefixtures("needs_llama")
COARSE = ("--alpha", 1e-6, "--resolution", 0.35)
LLAMA = {"engine": "llama.cpp"}


def audit_cache(url, folder, *flags, **bodies):
    env = {f"PARTYWALL_{role.upper()}_BODY": json.dumps(body) for role, body in bodies.items()}
    flags = ("--no-screens", "--no-sizing", "--max-replicas", 4, *flags)
    done = partywall("audit", url, "--channels", "cache", "--prompt-tokens", 96, "--out", folder, *flags, env=env)
    assert done.returncode != 2, done.stderr
    return done.returncode, json.loads((folder / "report.json").read_text())["channels"][0]


@pytest.fixture(scope="module")
def defaults():
    with llama() as engine:
        yield engine.url


@pytest.fixture(scope="module")
def isolating():
    with llama("-np", 2, *ISOLATING) as engine:
        yield engine.url


def test_defaults_leak(defaults, tmp_path):
    status, finding = audit_cache(defaults, tmp_path, "--max-trials", 60, "--sizing")
    assert (status, finding["verdict"]) == (1, "leak")
    assert "id_slot" in finding["remedy"]
    assert json.loads((tmp_path / "report.json").read_text())["channels"][1]["bits"]["lower"] > 2


def test_caching_off_is_inconclusive(defaults, tmp_path):
    off = {"cache_prompt": False}
    assert audit_cache(defaults, tmp_path, "--alpha", 1e-6, "--max-trials", 40, victim=off, prober=off)[0] == 3


def audit_replicas(method, folder, trials):
    with llama_replicas(2, method, "-np", 1) as nginx:
        result = audit_cache(nginx.url, folder, "--max-trials", trials)
        assert "[error]" not in nginx.output()
    return result


def test_replicas_taken_in_turn_leak(needs_nginx, tmp_path):
    status, finding = audit_replicas("", tmp_path, 60)
    assert (status, finding["controls"][0]["state"]) == (1, "passed")
    assert finding["copies"] >= 2


def test_replicas_taken_at_random_leak(needs_nginx, tmp_path):
    # nginx takes no seed, so the copies and the control are left to the seeded tests in tests/audit/test_replicas.py.
    assert audit_replicas("random", tmp_path, 200)[0] == 1


def test_replicas_with_a_slot_per_key_are_none_detected(needs_nginx, tmp_path):
    with llama_replicas(2, "", "-np", 2, *ISOLATING) as nginx:
        assert audit_cache(nginx.url, tmp_path, *COARSE, victim={"id_slot": 0}, prober={"id_slot": 1})[0] == 0


def test_through_the_gateway_nothing_is_detected_and_own_hits_are_kept(isolating, tmp_path):
    rules = {"caching": {"show_cache_counters": True}}
    with gateway(write_policy(tmp_path, policy(rules, backends=[backend(**LLAMA)]), isolating)) as server:
        status, finding = audit_cache(server.url, tmp_path, *COARSE)
    assert (status, finding["controls"][0]["state"]) == (0, "passed")


def test_the_gateway_refuses_llama_at_its_defaults(defaults, tmp_path):
    with gateway(write_policy(tmp_path, policy(backends=[backend(**LLAMA)]), defaults), ready_path="/health") as server:
        eventually(lambda: "backend_checked" in server.output())
        assert (post(server.url, None, None, "/ready")[0], post(server.url, "victim", chat())[0]) == (503, 503)
        assert "--cache-ram 0" in server.output()


def test_a_shared_draft_pool_is_noticed(tmp_path):
    document = policy(backends=[backend(**LLAMA, speculation="private")])
    with (
        llama("-np", 2, *ISOLATING, "--spec-type", "ngram-mod") as engine,
        gateway(write_policy(tmp_path, document, engine.url), ready_path="/health") as server,
    ):
        eventually(lambda: "shows shared_pool" in server.output())
        assert post(server.url, "victim", chat())[0] == 503


def test_more_tenants_than_slots(isolating, tmp_path):
    document = policy(
        {"caching": {"show_cache_counters": True}},
        backends=[backend(**LLAMA)],
        tenants=[tenant(name) for name in "abc"],
    )
    with gateway(write_policy(tmp_path, document, isolating)) as server:
        replies = [json.loads(post(server.url, who, chat("the same words " * 30))[2]) for who in "aabbccaa"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies] == [False, True] * 4


@pytest.fixture(scope="module")
def whole_model():
    with llama("-np", 2, *ISOLATING, model=WHOLE_MODEL) as engine:
        yield engine


def test_padded_and_resumed_replies_say_what_plain_ones_do(whole_model, tmp_path):
    # These deadlines are far slower than the engine, so each segment is a few tokens and none is late.
    rules = {
        "caching": {"kv_cache_scope": "none"},
        "scheduling": {"window": "2s", "shared_window": "2s"},
        "timing": {"first_token": "700ms", "per_prompt_kb": "1500ms", "per_token": "200ms"},
    }
    ask = {
        "model": "any",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 7,
    }
    plain = openai.OpenAI(base_url=f"{whole_model.url}/v1", api_key="none").chat.completions.create(**ask)
    assert "Paris" in plain.choices[0].message.content
    path = write_policy(tmp_path, policy(rules, sensitive=True, backends=[backend(**LLAMA)]), whole_model.url)
    # Canaries wait for their turns too.
    with gateway(path, patience=240) as server:
        for key in ("victim-key", "prober-key"):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key)
            earlier = whole_model.output().count("prompt eval time")
            with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
            eventually(lambda earlier=earlier: whole_model.output().count("prompt eval time") >= earlier + 2)
            assert reply.choices[0].message.content == plain.choices[0].message.content
            assert reply.usage.total_tokens == plain.usage.total_tokens


def test_what_llama_itself_serves_is_served(isolating, tmp_path):
    bodies = [
        chat(grammar='root ::= "yes"', repeat_penalty=1.1, chat_template_kwargs={"enable_thinking": False}),
        chat(
            response_format={"type": "json_object", "schema": {"const": 7}}, modalities=["text"], max_tokens=64, new=1
        ),
    ]
    with gateway(write_policy(tmp_path, policy(backends=[backend(**LLAMA)]), isolating)) as server:
        replies = [json.loads(post(server.url, "victim", body)[2])["choices"][0]["message"] for body in bodies]
        tokens = json.loads(post(server.url, "victim", {"content": "one two"}, "/tokenize")[2])["tokens"]
        (model,) = json.loads(post(server.url, "victim", None, "/v1/models")[2])["data"]
        status, _, body = post(server.url, "victim", chat("word " * 5000, stream=True))
        strict = openai.OpenAI(base_url=server.url, api_key="victim-key", _strict_response_validation=True)
        assert strict.responses.create(model="any", input="hi", max_output_tokens=4, include=[]).usage.output_tokens
    assert (replies[0]["content"], replies[1]["content"].strip(), len(tokens)) == ("yes", "7", 2)
    error = json.loads(body)["error"]
    assert (status, error["type"], error["n_ctx"]) == (400, "exceed_context_size_error", model["max_model_len"])


def test_audio_for_a_text_model_is_refused_with_the_cause(isolating, tmp_path):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    document = policy(backends=[backend(**LLAMA)], tenants=[tenant("a")])
    with gateway(write_policy(tmp_path, document, isolating)) as server:
        status, _, body = post(server.url, "a", chat([audio]))
    assert status == 400
    assert b"audio input is not supported" in body


def test_an_engine_that_will_not_go_on_from_its_text_is_not_resumed(tmp_path):
    document = policy(
        {"scheduling": {"window": "1s", "shared_window": "4s"}}, sensitive=True, backends=[backend(**LLAMA)]
    )
    with (
        llama("-np", 2, *ISOLATING, "--no-prefill-assistant") as engine,
        gateway(write_policy(tmp_path, document, engine.url)) as server,
    ):
        assert b"cannot be resumed" in post(server.url, "victim", chat(max_tokens=30))[2]


def test_router_mode_is_served_when_dedicated(tmp_path):
    (tmp_path / "fast.gguf").symlink_to(FAST_MODEL)
    port, document = free_port(), policy(backends=[backend(**LLAMA)], tenants=[tenant("a")])
    command = [LLAMA_SERVER, "--models-dir", tmp_path, "--host", "127.0.0.1", "--port", port, "-c", 1024, "-t", 1]
    with running(command, port, "/health") as engine, gateway(write_policy(tmp_path, document, engine.url)) as server:
        assert post(server.url, "a", chat(model="fast"))[0] == 200


def test_a_dedicated_engine_serves_every_dialect(isolating, tmp_path):
    with gateway(
        write_policy(tmp_path, policy(backends=[backend(**LLAMA)], tenants=[tenant("a")]), isolating)
    ) as server:
        ask = {"model": "any", "max_tokens": 4, "messages": [{"role": "user", "content": "hi"}]}
        with anthropic.Anthropic(base_url=server.url, api_key="a-key").messages.stream(**ask) as events:
            assert events.get_final_message().usage.output_tokens > 0
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="a-key")
        assert client.responses.create(model="any", input="hi", max_output_tokens=16).usage.output_tokens > 0
        assert client.completions.create(model="any", prompt="hi", max_tokens=4).usage.completion_tokens > 0
