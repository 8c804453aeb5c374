"""What the scheduler takes from vLLM is checked, and the work that a request causes outside its price is bounded."""

import gc
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.sampling_params import SamplingParams, SamplingType, StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from partywall.controls.shares.core import constants
from partywall.vllm import grammars, internals, seeds
from partywall.vllm.settings import CannotIsolate
from tests.in_vllm.engine import START, TICK, Engine, alone, configuration, prompt, table

AMBIGUOUS = "([a-z ]+,? ?){1,200}\x01"
SLOW = StructuredOutputsParams(regex=AMBIGUOUS)


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def engine(request):
    with Engine(configuration(tokenizer=True, asynchronous=request.param)) as engine:
        engine.tell(table=table(a=0.25, b=0.25), since=START)
        yield engine


def test_a_slow_grammar_ends_its_own_request_and_no_other(engine):
    engine.request("slow", "a", TICK, prompt(0, 5), 40, sender="slow", structured_outputs=SLOW)
    quick = StructuredOutputsParams(grammar='root ::= "heron and crane, sparrow and wren, kestrel and hawk"')
    engine.request("quick", "a", TICK, prompt(0, 5), 40, structured_outputs=quick)
    engine.run()
    mark = engine.outputs["slow"][-1][0]
    assert (mark["ending"], mark["late"]) == ("slow_grammar", True) and len(engine.tokens("slow")) < 20
    assert engine.grammars.tokenizer.decode(engine.tokens("quick")[:-1]).endswith("kestrel and hawk")


def test_one_tenants_grammars_have_one_bound_together(monkeypatch):
    monkeypatch.setattr(constants, "GRAMMAR_PART_OF_TIME", 0)
    monkeypatch.setattr(constants, "GRAMMAR_BURST_SECONDS", 0.1)

    class Costly:
        def accept_tokens(self, request_id, tokens):
            end = time.thread_time() + 0.04
            while time.thread_time() < end:
                pass

    def too_slow(times):
        bounded = [grammars.BoundedGrammar(Costly(), each) for each in times]
        return [each.accept_tokens("r", [1]) and each.is_too_slow for each in bounded]

    assert too_slow([grammars.GrammarTime()] * 4) == [False, False, True, True]
    assert too_slow([grammars.GrammarTime() for _ in range(4)]) == [False] * 4


def test_a_schema_is_held_to_the_same_bound(engine, monkeypatch):
    """Which schemas are slow differs between versions, so here every grammar is too slow."""
    monkeypatch.setattr(constants, "GRAMMAR_BURST_SECONDS", 1e-9)
    monkeypatch.setattr(constants, "GRAMMAR_SECONDS_SAVED", 1e-9)
    schema = StructuredOutputsParams(json={"type": "array", "items": {"type": "integer"}, "minItems": 30})
    engine.request("slow", "a", TICK, prompt(0, 5), 40, structured_outputs=schema)
    assert engine.run().outputs["slow"][-1][0]["ending"] == "slow_grammar"


def test_the_leaky_twin_lets_a_slow_grammar_run(engine, monkeypatch):
    monkeypatch.setattr(constants, "GRAMMAR_BURST_SECONDS", 1e9)
    engine.request("slow", "a", TICK, prompt(0, 5), 5, structured_outputs=SLOW)
    assert len(engine.run().tokens("slow")) == 5


def test_a_grammar_that_does_not_compile_fails_alone(engine):
    engine.request("bad", "a", TICK, prompt(0, 5), 5, structured_outputs=StructuredOutputsParams(grammar="root ::= ("))
    engine.request("good", "a", TICK, prompt(0, 5), 5)
    assert (len(engine.run().tokens("bad")), len(engine.tokens("good"))) == (0, 5)


def test_a_stop_string_costs_the_same_after_any_prompt(engine):
    request = Request("r", prompt(0, 2000), SamplingParams(stop=["x"]), None)
    primed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenizers.decoders.DecodeStream", lambda ids, **_: primed.append(len(ids)))
        internals.stop_finder(engine.grammars.tokenizer, request)
    assert 0 < primed[0] <= 32


def test_shares_that_are_gone_leave_no_compiler_and_no_thread(engine):
    def compilers():
        gc.collect()
        return weakref.WeakSet(each for each in gc.get_objects() if type(each) is StructuredOutputManager)

    def run_one(share):
        choice = StructuredOutputsParams(json_object=True)
        engine.request("r", share, engine.clock.time - START + 2 * TICK, prompt(0, 5), 2, structured_outputs=choice)
        engine.run()

    run_one("a")
    before, threads = len(compilers()), set(threading.enumerate())
    for name in ("c", "d", "e"):
        engine.tell(table=table(a=0.25, b=0.25, **{name: 0.1}), since=engine.clock.time + TICK)
        run_one(name)
    engine.tell(table=table(a=0.25, b=0.25), since=engine.clock.time + TICK)
    run_one("a share that never was")
    assert len(compilers()) == before
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()


def test_the_requests_of_a_tenant_that_is_no_longer_sensitive_finish_in_the_pool(engine):
    prompts = {f"r{number}": prompt(number, 350) for number in range(6)}
    for name, tokens in prompts.items():
        engine.request(name, "a", TICK, tokens, 100)
    engine.at(40 * TICK, engine.tell, table=table(b=0.25), since=START + 45 * TICK, to_pool=["a"])
    engine.run()
    assert {name: engine.tokens(name) for name in prompts} == {name: alone(each, 100) for name, each in prompts.items()}
    assert not engine.scheduler.get_kv_cache_usage()


def test_a_look_up_reads_one_shares_cache_and_does_not_wait_in_its_queue(engine):
    engine.request("plant", "a", TICK, prompt(0, 100), 1)
    for number in range(40):
        engine.request(f"busy {number}", "b", TICK, prompt(number + 1, 1000), 20)
    for share in ("", "a", "b"):
        engine.request(f"in {share}", share, 9 * TICK, prompt(0, 100), 1, looks_up=True)
    marks = [engine.run().outputs[f"in {share}"][0][0] for share in ("", "a", "b")]
    assert [(mark["time"] - START, mark["cached"]) for mark in marks] == [(10 * TICK, n) for n in (0, 96, 0)]


@pytest.mark.parametrize("kind", ["scheduler", "grammar manager", "grammar manager with a tokenizer", "request"])
def test_a_name_that_vllm_has_dropped_stops_the_engine(kind, monkeypatch):
    monkeypatch.setitem(internals.NAMES, kind, [*internals.NAMES[kind], "renamed_in_this_release"])
    with pytest.raises(CannotIsolate, match=f"no renamed_in_this_release in its {kind}"):
        Engine(configuration(tokenizer=True))


@pytest.mark.parametrize(
    ("method", "has_experts", "is_alone"),
    [
        (None, True, True),
        (Fp8Config(True, "dynamic"), False, False),
        (Fp8Config(True, "static"), False, True),
        (Fp8Config(True, "static"), True, False),
        (Fp8Config(True, "dynamic", weight_block_size=[128, 128]), False, True),
        (SimpleNamespace(get_name=lambda: "auto_awq", online_quantization_config=None), False, True),
        (SimpleNamespace(get_name=lambda: "auto_awq", online_quantization_config=object()), False, False),
        (SimpleNamespace(get_name=lambda: "a method of next year's"), False, False),
    ],
)
def test_only_a_listed_quantisation_lets_passes_be_joined(method, has_experts, is_alone):
    config = SimpleNamespace(quant_config=method, model_config=SimpleNamespace(is_moe=has_experts))
    assert internals.scales_each_row_alone(config) is is_alone


@pytest.mark.parametrize("has_shares", [False, True])
def test_the_plug_in_seeds_a_request_that_asks_and_under_shares_every_one(has_shares, monkeypatch):
    monkeypatch.setattr(Request, "__init__", Request.__init__)
    seeds.install(has_shares)
    asked, own, plain = SamplingParams(extra_args={"partywall_seed": 7}), SamplingParams(seed=0), SamplingParams()
    for sampling in (asked, own, plain):
        assert sampling.sampling_type != SamplingType.GREEDY
        Request("r", [0], sampling, None)
    assert (asked.seed, asked.sampling_type, own.seed) == (7, SamplingType.RANDOM_SEED, 0)
    assert (plain.seed is not None) == has_shares
