"""Shares in the whole vLLM, with its default flags."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.whole_vllm.stack import POOL_TENANT, ROUTES, SENSITIVE, SPECULATING, TENANTS, eventually, metric

ENGINE = {"flags": [], "speculation": "none"}
# The first test also waits for the engines and the canaries.
pytestmark = pytest.mark.timeout(700)
each_tenant = pytest.mark.parametrize("tenant", TENANTS)
streamed_and_plain = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
# It would take many minutes, so only a hang-up can end it within a test.
ENDLESS = 60_000


def shows_marks(headers, body):
    return "partywall" in body.lower() or bool(re.search(r"partywall\S*(mark|stamp)", headers.lower()))


@each_tenant
@streamed_and_plain
@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_is_whole_and_its_marks_stop_at_the_gateway(stack, route, stream, tenant):
    expected, used = stack.ask(None, route).text, stack.seconds_used(tenant)
    stack.tap.from_engine.clear()
    reply = stack.ask(tenant, route, stream=stream)
    assert reply.text.split() == expected.split() and len(expected.split()) == 16
    assert not shows_marks(str(reply.headers), reply.body)
    assert shows_marks(*stack.tap.from_engine.decode().split("\r\n\r\n", 1))
    assert stack.is_in_force(SENSITIVE)
    eventually(lambda: stack.seconds_used(tenant) > used, "the tenant's share was charged")


@pytest.mark.parametrize("route", ROUTES)
def test_many_streams_get_the_same_text_in_fewer_chunks(stack, route):
    expected = stack.ask(None, route, 100).text
    with stack.device(follows_batch=False), ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: stack.ask(POOL_TENANT, route, 100, stream=True), range(8)))
    assert all(reply.text.split() == expected.split() for reply in replies)
    assert min(len(reply.parts) for reply in replies) < 70


@pytest.mark.parametrize(
    ("observer", "busy", "is_the_same"),
    [(POOL_TENANT, SENSITIVE, True), (SPECULATING, SENSITIVE, True), (POOL_TENANT, POOL_TENANT, False)],
    ids=["pool", "another share", "leaky twin in one pass"],
)
def test_text_does_not_follow_a_busy_share(stack, observer, busy, is_the_same):
    stack.wait_until_idle()
    alone = stack.ask(observer, tokens=60).text
    with stack.sending(busy, tokens=ENDLESS, stream=True):
        eventually(lambda: metric(stack.engine.port, "vllm:num_requests_running") == 1, "the request ran")
        assert (stack.ask(observer, tokens=60).text == alone) == is_the_same
    stack.wait_until_idle()


def test_scheduling_is_asynchronous(stack):
    assert stack.ask(POOL_TENANT).text
    assert "Steps overlap" in stack.engine.output()


@each_tenant
@streamed_and_plain
def test_a_stop_string_ends_a_reply(stack, tenant, stream):
    whole = stack.ask(None).text
    stop = " ".join(whole.split()[5:7])[2:-1]  # It begins in one token and ends in the next.
    reply = stack.ask(tenant, tokens=ENDLESS, stop=[stop], stream=stream)
    assert (reply.text, reply.finish_reasons) == (whole[: whole.index(stop)], ["stop"])
    stack.wait_until_idle()


@each_tenant
@streamed_and_plain
def test_a_reply_follows_its_schema(stack, tenant, stream):
    birds = {"enum": ["heron", "crane"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "bird", "schema": birds}}
    reply = stack.ask(tenant, "chat/completions", tokens=50, response_format=wanted, stream=stream)
    assert json.loads(reply.text) in birds["enum"] and reply.finish_reasons == ["stop"]


@each_tenant
@streamed_and_plain
def test_a_hang_up_frees_the_engine(stack, tenant, stream):
    stack.wait_until_idle()
    with stack.sending(tenant, tokens=ENDLESS, stream=stream):
        eventually(lambda: metric(stack.engine.port, "vllm:num_requests_running") == 1, "the request ran")
    stack.wait_until_idle()
    assert stack.ask(tenant).text


def texts_alone_and_after_another(stack, tenant, other, **fields):
    """Twice alone, and once after another's reply. Each begins with the engine's shared stream at its start."""
    texts = []
    for is_alone in (True, True, False):
        stack.wait_until_idle()
        stack.engine.device(rewind=True)
        if not is_alone:
            assert stack.ask(other, tokens=4, temperature=1).text
        texts.append(stack.ask(tenant, tokens=12, temperature=1, **fields).text.split())
    return texts


@pytest.mark.parametrize(("tenant", "other"), [TENANTS, TENANTS[::-1]])
def test_sampled_text_does_not_follow_another_tenants_tokens(stack, tenant, other):
    alone, again, after = texts_alone_and_after_another(stack, tenant, other)
    assert alone != again and after[:8] != alone[4:]
    alone, again, after = texts_alone_and_after_another(stack, tenant, other, seed=7)
    assert alone == again == after


def test_the_leaky_twin_draws_all_text_from_one_stream(stack):
    """With shares the plug-in seeds even a bare request, so the device is told to ignore seeds."""
    with stack.device(ignores_seeds=True):
        alone, again, after = texts_alone_and_after_another(stack, None, None)
    assert alone == again and after[:8] == alone[4:]


@each_tenant
def test_a_reply_outlasts_a_pause_of_the_device(stack, tenant):
    expected = stack.ask(None).text
    stack.engine.device(pause=1.5)
    assert stack.ask(tenant, stream=True).text == expected


# Last, since a mask that was given up on goes on using a core.
@each_tenant
def test_a_slow_grammar_gets_a_400_and_others_go_on(stack, tenant):
    reply = stack.ask(tenant, tokens=60, structured_outputs={"regex": "([a-z ]+,? ?){1,200}\x01"})
    assert reply.status == 400 and "engine_rejected" in reply.body and "grammar takes too long" in reply.body
    assert stack.ask(SENSITIVE).text == stack.ask(None).text
