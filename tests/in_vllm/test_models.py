"""Shares for each family of models. The cache managers are vLLM's own, and the model's outputs are made up."""

import gc
import random
from dataclasses import replace
from functools import cache

import pytest
import xgrammar
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.scheduler import Scheduler as Stock

from partywall.controls.shares.core.credit import Grant
from partywall.controls.shares.core.table import Capacity
from partywall.vllm import internals
from partywall.vllm.settings import CannotIsolate
from partywall.vllm.share import StockShare
from tests.in_vllm.engine import COST, IS_OLDEST, START, TICK, Engine, alone, configuration, prompt, table
from tests.in_vllm.layers import Model

HYBRID = Model(("full", "state", "state"), block=64)
WINDOWS = Model(("full", "window", "window"), step_tokens=256)
MODELS = {
    "hybrid": HYBRID,
    "hybrid with hits inside a block": replace(HYBRID, hashed=16),
    "windows": WINDOWS,
    "experts": Model(("full",), has_experts=True),
}
ALIGNED = replace(HYBRID, checkpoints=True, alignment=32)
if not IS_OLDEST:
    MODELS |= {"hybrid with checkpoints": replace(HYBRID, hashed=16, checkpoints=True), "aligned hybrid": ALIGNED}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
each_schedule = pytest.mark.parametrize("asynchronous", [False, True], ids=["synchronous", "asynchronous"])
since_0_36 = pytest.mark.skipif(IS_OLDEST, reason="this vLLM has no alignment of chunks")


def started(model, blocks=None, asynchronous=False, joined=False, cost=COST, **fractions):
    engine = model.engine(blocks or (161 if "state" in model.groups else 481), asynchronous=asynchronous)
    shares = table(joined, **fractions or {"a": 0.25, "b": 0.25})._replace(cost=cost)
    assert engine.tell(table=shares, since=START).problem is None
    return engine


def soon(engine):
    return engine.clock.time - START + 2 * TICK


def run(engine, most_steps=5000):
    """A request that never moves fails the test, and does not hang it."""
    step, limit = engine.step, iter(range(most_steps))

    def counted():
        assert next(limit, None) is not None, "a request is stuck"
        step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "step", counted)
        return engine.run()


def cached(engine, share, tokens, **parameters):
    name = f"{share}/{len(engine.outputs)}"
    engine.request(name, share, soon(engine), tokens, 1, **parameters)
    return run(engine).outputs[name][0][0]["cached"]


def transcript(model, others, asynchronous=False, tables=(), looks_up=False):
    """Of share a. Every share sends the same prompts, each several times, and more at once than its blocks hold."""
    with started(model, asynchronous=asynchronous) as engine:
        for since, each in tables:
            engine.at(since - 5 * TICK, engine.tell, table=each, since=START + since)
        texts = {}
        for share in [*others, "a"]:
            rng = random.Random(share)
            for number in range(14):
                name, due = f"{share}/{number}", rng.randrange(10, 100) * TICK
                texts[name] = prompt(rng.randrange(2), rng.choice([1, 200, 450])), rng.choice([2, 90])
                engine.at(due - 5 * TICK, engine.request, name, share, due, *texts[name])
        for due in range(10 * TICK, 200 * TICK, 3 * TICK) if looks_up else ():
            engine.at(due - 5 * TICK, engine.request, f"look {due}", "a", due, prompt(due % 2, 450), 1, looks_up=True)
        run(engine)
        assert not engine.scheduler.get_kv_cache_usage()
        own = {name: engine.outputs[name] for name in texts if name.startswith("a/")}
        assert all(engine.tokens(name) == alone(*texts[name]) for name in own)
        return own


@cache
def transcript_alone(model, asynchronous):
    return transcript(model, [], asynchronous)


@each_model
@each_schedule
def test_a_shares_transcript_is_the_same_alone_and_beside_others(model, asynchronous):
    first = transcript_alone(model, asynchronous)
    assert any(outputs[0][0]["cached"] for outputs in first.values())
    assert transcript(model, ["", "b"], asynchronous) == first


@pytest.mark.parametrize("family", ["hybrid", "windows", "experts"])
def test_the_leaky_twin_lends_the_pools_time(family):
    model, lending = MODELS[family], [(5 * TICK, table(a=0.25, b=0.25)._replace(tick=0))]
    assert transcript(model, [""], tables=lending) != transcript(model, [], tables=lending)


@each_model
def test_a_share_keeps_its_hits_through_a_flood_that_evicts_the_pools(model):
    with started(model) as engine:
        text = prompt(0, 400)
        assert [cached(engine, share, text) for share in ("a", "b", "")] == [0, 0, 0]
        assert [cached(engine, share, text) for share in ("a", "")] == [384, 384]
        for seed in range(1, 14):
            cached(engine, "", prompt(seed, 600))
        assert [cached(engine, share, text) for share in ("a", "")] == [384, 0]


RESIZES = [(40 * TICK, table(a=0.25, b=0.5)), (70 * TICK, table(a=0.4, b=0.2)), (90 * TICK, table(a=0.25, b=0.25))]


@each_model
def test_blocks_that_change_hands_carry_nothing_over(model):
    """The worker fails any read of what another share wrote."""
    assert transcript(model, ["", "b"], True, RESIZES) == transcript(model, [], True, RESIZES)


@pytest.mark.parametrize("is_twin", [False, True])
def test_a_state_that_was_given_away_is_no_longer_a_hit(is_twin, monkeypatch):
    with started(HYBRID, a=0.5, b=0.1) as engine:
        assert [cached(engine, "a", prompt(0, 400)) for _ in range(2)] == [0, 384]
        if is_twin:
            pool = engine.scheduler._engine.shares["a"].stock.kv_cache_manager.block_pool
            monkeypatch.setattr(pool, "_maybe_evict_cached_block", lambda block: False)
        engine.tell(table=table(a=0.02, b=0.58), since=engine.clock.time + TICK)
        engine.request("look", "a", soon(engine), prompt(0, 400), 1, looks_up=True)
        assert run(engine).outputs["look"][0][0]["cached"] == (384 if is_twin else 0)


@each_model
def test_a_look_up_finds_any_prompt_from_the_shortest_that_the_engine_names(model):
    with started(model) as engine:
        shortest = engine.scheduler._engine.block
        for length in (shortest, shortest + 160, 4 * model.block, 4 * model.block + 1):
            text = prompt(length, length)
            cached(engine, "", text)
            assert [bool(cached(engine, share, text, looks_up=True)) for share in ("", "a")] == [True, False]


@each_model
def test_look_ups_change_nothing_in_a_share(model):
    assert transcript(model, [], looks_up=True) == transcript_alone(model, False)


def test_the_leaky_twin_of_a_look_up_makes_what_it_finds_recent(monkeypatch):
    def free_blocks_around_a_look_up():
        with started(HYBRID) as engine:
            for seed in range(2):
                cached(engine, "a", prompt(seed, 400))
            queue = engine.scheduler._engine.shares["a"].stock.kv_cache_manager.block_pool.free_block_queue
            before = [(block.block_id, block.block_hash) for block in queue.get_all_free_blocks()]
            assert cached(engine, "a", prompt(0, 400), looks_up=True)
            return before == [(block.block_id, block.block_hash) for block in queue.get_all_free_blocks()]

    def look_up_and_touch(share, request):
        manager = share.stock.kv_cache_manager
        found, tokens, _ = manager.get_computed_blocks(request)
        manager.block_pool.touch(found.blocks[0])
        manager.block_pool.free_blocks(found.blocks[0])
        return tokens

    assert free_blocks_around_a_look_up()
    monkeypatch.setattr(StockShare, "look_up", look_up_and_touch)
    assert not free_blocks_around_a_look_up()


def share_with(engine, *lengths):
    """Share a, with these prompts in its queue, to be given grants by hand."""
    cached(engine, "a", prompt(0, 5))
    share = engine.scheduler._engine.shares["a"]
    for number, length in enumerate(lengths):
        engine.request(f"a/by hand {number}", "a", soon(engine), prompt(number + 1, length), 50)
        share.add(engine.scheduler._dispatcher.entries[f"a/by hand {number}"].request)
    return share


@pytest.mark.parametrize("is_twin", [False, True])
def test_a_chunk_of_less_than_a_block_moves_beside_another_request(is_twin, monkeypatch):
    if is_twin:
        monkeypatch.delattr(internals._AnyChunk, "_mamba_block_aligned_split")
    with started(HYBRID) as engine:
        share = share_with(engine, 40, 400)
        assert share.schedule(Grant(70, 2)).tokens == (40 if is_twin else 70)


@pytest.mark.parametrize("is_twin", [False, True])
def test_what_a_chunk_leaves_goes_to_no_request_that_the_grant_did_not_price(is_twin, monkeypatch):
    if is_twin:
        monkeypatch.setattr(internals._AnyChunk, "_mamba_block_aligned_split", Stock._mamba_block_aligned_split)
    with started(HYBRID) as engine:
        share = share_with(engine, 400, 400)
        monkeypatch.setattr(share.stock, "_mamba_block_aligned_split", lambda *arguments: 10)
        assert share.schedule(Grant(20, 2)).sequences == 2
        monkeypatch.delattr(share.stock, "_mamba_block_aligned_split")
        # The first stops at the end of its block, after 54 tokens.
        assert share.schedule(Grant(60, 1)).sequences == (2 if is_twin else 1)


def reads_every_prompt(model, lengths, **fractions):
    with started(model, 4001, **fractions) as engine:
        for length in lengths:
            # The longer prompt reads whatever the shorter left in the cache.
            for name, text in {f"a/{length}": prompt(length, length), f"a/{length}+": prompt(length, 140)}.items():
                engine.request(name, "a", soon(engine), text, 2)
                assert run(engine, 500).tokens(name) == alone(text, 2)


@pytest.mark.parametrize(
    ("model", "lookahead"),
    [
        pytest.param(ALIGNED, 0, marks=since_0_36),
        pytest.param(ALIGNED, 5, marks=since_0_36),
        (HYBRID, 14),
        (Model(("full",)), 14),
    ],
)
def test_a_small_share_gets_chunks_that_suit_the_alignment_and_the_drafter(model, lookahead, monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", lookahead)
    lengths = [14, 33, 36, 64, 65, 66, 129, 133]
    slow = {"cost": COST._replace(token=1.0), "a": 0.25}  # A pass pays for only a few tokens.
    for joined in (False, True):
        reads_every_prompt(model, lengths, joined=joined, **slow)
    least_chunk = internals.least_chunk
    monkeypatch.setattr(internals, "least_chunk", lambda stock: least_chunk(stock) - 1)
    with pytest.raises(AssertionError, match="stuck"):
        reads_every_prompt(model, lengths, **slow)


def test_the_twin_with_vllms_own_rules_stalls_on_a_prompt_that_ends_just_after_a_block(monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 14)
    monkeypatch.delattr(internals._AnyChunk, internals._CLIP)
    with pytest.raises(AssertionError, match="stuck"):
        reads_every_prompt(HYBRID, [65], a=0.02)


@since_0_36
def test_a_share_with_too_few_tokens_for_an_aligned_chunk_refuses_long_prompts():
    with started(ALIGNED, 4001, joined=True, a=0.01) as engine:
        for length in (100, 10):
            engine.request(f"a/{length}", "a", TICK, prompt(0, length), 2)
        assert run(engine).outputs["a/100"][0][0]["ending"] == "too_large" and len(engine.tokens("a/10")) == 2


@each_model
@each_schedule
def test_the_longest_request_that_a_share_admits_runs_to_its_end(model, asynchronous):
    with started(model, 101 if "state" in model.groups else 481, asynchronous, a=0.25) as engine:
        cached(engine, "a", prompt(0, 90))
        longest = engine.scheduler._engine.shares["a"].largest
        assert 300 < longest < 2048
        for name, length in {
            "a/long prompt": longest - 3,
            "a/again": longest - 3,
            "a/long reply": longest - 200,
        }.items():
            engine.request(name, "a", soon(engine), prompt(0, length), 1000)
            assert length + len(run(engine).tokens(name)) == longest


def test_a_sliding_window_is_charged_for_its_window_and_not_for_the_request():
    with started(WINDOWS, 721, a=0.25) as engine:
        # Were all three groups charged in full, these 180 blocks would hold 960 tokens.
        assert engine.scheduler._engine.tokens_in(Capacity(180, 1, 64)) == (180 - 2 * 21) * 16
        engine.request("a/r", "a", TICK, prompt(0, 2000), 48)
        assert run(engine).tokens("a/r") == alone(prompt(0, 2000), 48)


def test_a_model_with_no_full_attention_has_its_whole_context_in_a_small_share():
    with started(replace(WINDOWS, groups=("window",)), 101, a=0.25) as engine:
        engine.request("a/r", "a", TICK, prompt(0, 2000), 48)
        assert len(run(engine).tokens("a/r")) == 48


def test_only_state_that_is_known_to_start_empty_is_served():
    with pytest.raises(CannotIsolate, match=r"last owner \(LINEAR\)"):
        replace(HYBRID, state_kind="LINEAR").engine(100)
    with replace(HYBRID, state_kind="SHORT_CONV").engine(100) as engine:
        engine.request("one", None, 0, prompt(1, 40), 3)
        assert len(engine.run().tokens("one")) == 3


def test_the_rust_front_end_is_refused_by_name(monkeypatch):
    config = configuration()
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(CannotIsolate, match="Rust front end"):
        Engine(config)


def test_a_new_share_makes_no_blocks_of_its_own():
    def count_blocks():
        return sum(type(each) is KVCacheBlock for each in gc.get_objects())

    with started(HYBRID, 28_000) as engine:
        before = count_blocks()
        engine.tell(table=table(**dict.fromkeys("abcdefghijkl", 0.05)), since=engine.clock.time + TICK)
        assert cached(engine, "l", prompt(0, 100)) == 0
        assert before >= 28_000 and count_blocks() - before < 100


def test_new_shares_have_compilers_of_their_own_over_one_index_of_the_vocabulary(monkeypatch):
    indexes, initialise = [], xgrammar.GrammarCompiler.__init__

    def recording(compiler, index, **keywords):
        indexes.append(index)
        initialise(compiler, index, **keywords)

    def built():
        for compiler in engine.scheduler._engine._compilers.values():
            compiler._built.result()
        return len(indexes), len(set(map(id, indexes)))

    monkeypatch.setattr(xgrammar.GrammarCompiler, "__init__", recording)
    with Engine(configuration(tokenizer=True)) as engine:
        compilers, distinct = built()
        engine.tell(table=table(a=0.2, b=0.2), since=START)
        assert compilers and built() == (3 * compilers, distinct)


@pytest.mark.parametrize(
    "kind",
    [
        *("configuration", "cache configuration", "cache group", "cache manager"),
        *("scheduler class", "statistics", "outputs", "environment", "xgrammar", "xgrammar backend"),
    ],
)
def test_a_name_that_vllm_has_dropped_stops_the_engine(kind, monkeypatch):
    monkeypatch.setitem(internals.NAMES, kind, [*internals.NAMES[kind], "renamed_in_this_release"])
    with pytest.raises(CannotIsolate, match=f"no renamed_in_this_release in its {kind}"):
        HYBRID.engine(100)
