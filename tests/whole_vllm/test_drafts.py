"""Shares in the whole vLLM, with drafts and asynchronous scheduling."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.whole_vllm.stack import POOL_TENANT, SENSITIVE, SPECULATING, metric
from tools.standin.launch import DRAFTS

ENGINE = {"flags": DRAFTS, "speculation": "private"}
# The first test also waits for the engines and the canaries.
pytestmark = pytest.mark.timeout(700)
EVERYONE = [POOL_TENANT, SENSITIVE, SPECULATING]


def drafts(stack):
    stack.wait_until_idle()
    return [metric(stack.engine.port, f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]


def at_once(stack, *arguments, **fields):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda tenant: stack.ask(tenant, *arguments, **fields), EVERYONE))


@pytest.mark.parametrize(("tenant", "gets_drafts"), [(POOL_TENANT, True), (SENSITIVE, False), (SPECULATING, True)])
def test_drafts_go_only_to_those_who_may_speculate(stack, tenant, gets_drafts):
    expected, before = stack.ask(None, tokens=40).text, drafts(stack)
    assert stack.ask(tenant, tokens=40, stream=True).text == expected
    assert [now > then for now, then in zip(drafts(stack), before, strict=True)] == [gets_drafts] * 2
    assert "Steps overlap" in stack.engine.output()


def test_a_stop_string_ends_replies_with_drafts_and_without(stack):
    whole = stack.ask(None, tokens=40).text
    stop = " ".join(whole.split()[30:32])
    replies = at_once(stack, tokens=60_000, stop=[stop], stream=True)
    assert [reply.text for reply in replies] == [whole[: whole.index(stop)]] * 3
    stack.wait_until_idle()


def test_grammars_hold_in_steps_with_drafts_and_without(stack):
    birds = {"enum": ["heron and crane, sparrow and wren", "kestrel and hawk, raven and rook"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "birds", "schema": birds}}
    replies = at_once(stack, "chat/completions", tokens=60, response_format=wanted)
    assert all(json.loads(reply.text) in birds["enum"] for reply in replies)
