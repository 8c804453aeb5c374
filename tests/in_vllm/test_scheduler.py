"""`partywall.vllm.Scheduler` over vLLM's real schedulers. `make test-vllm` runs these under each official wheel."""

import http.client
import random
from types import SimpleNamespace

import pytest
from vllm.config import AttentionConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import RequestStatus

from partywall.controls.shares.core.messages import CONTROL_PATH, Order, Status
from partywall.vllm import Scheduler, merging, sampler
from partywall.vllm.settings import CannotIsolate
from tests.in_vllm.engine import COST, DRAFTS, IS_OLDEST, SEAL, START, TICK, Engine, alone, configuration, prompt, table

MODES = {"plain": {}, "asynchronous": {"asynchronous": True}, "drafts": {"drafts": True}}
TABLE = table(a=0.25, b=0.25)


def traffic(engine, share, seed, count=30):
    """Repeats that hit the cache, replies that preempt each other, and hang-ups. Each arrives at some earlier time."""
    rng, arrival = random.Random(f"{share} {seed}"), random.Random(len(engine._events))
    for number in range(count):
        name, due = f"{share}/{number}", rng.randrange(10 * TICK, 150 * TICK)
        text = prompt(rng.randrange(4), rng.choice([5, 200, 700]))
        engine.at(due - arrival.randrange(TICK, 9 * TICK), engine.request, name, share, due, text, rng.choice([2, 300]))
        if rng.random() < 0.3:
            end = due + rng.randrange(60 * TICK)
            engine.at(end - arrival.randrange(TICK, 9 * TICK), engine.tell, hang_ups=[(name, START + end)])


def own(engine, observer, has_batches):
    names = [name for name in engine.outputs if name.startswith(f"{observer}/")]
    return {name: (engine.outputs[name], has_batches and engine.worker.batches[name]) for name in names}


def transcript(observer, others, tables, has_batches=True, **mode):
    with Engine(configuration(**mode)) as engine:
        for since, each in tables.items():
            engine.at(max(0, since - 5 * TICK), engine.tell, table=each, since=START + since)
        for share in [*others, observer]:
            traffic(engine, share, 1)
        preempted, preempt = [], type(engine.scheduler._engine.shares[""].stock)._preempt_request
        with pytest.MonkeyPatch.context() as patch:
            stock = type(engine.scheduler._engine.shares[""].stock)
            patch.setattr(stock, "_preempt_request", lambda *a, **k: (preempted.append(a[1]), preempt(*a, **k)))
            engine.run()
        assert not engine.scheduler.get_kv_cache_usage() and not engine.scheduler._passes
        assert any(request.request_id.startswith(f"{observer}/") for request in preempted)
        return own(engine, observer, has_batches)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("observer", "others"), [("", ["a", "b"]), ("a", ["", "b"])])
def test_a_shares_tokens_ticks_and_batches_do_not_depend_on_the_others(observer, others, mode):
    first = transcript(observer, [], {0: TABLE}, **MODES[mode])
    assert len(first) == 30 and not any(mark.get("late") for outputs, _ in first.values() for mark, *_ in outputs)
    assert any(outputs[0][0].get("cached") for outputs, _ in first.values())
    assert transcript(observer, others, {0: TABLE}, **MODES[mode]) == first


def following(observer, others, stalls=(), joined=False, **mode):
    """A step is as long as the pool's work. The first that the pool has after each of those times stalls."""
    with Engine(configuration(**mode)) as engine:
        engine.noise, engine.grace, waiting = [1, 2, 3], 30_000, list(stalls)
        engine.tell(
            table=table(joined, a=0.25, b=0.25)._replace(tick=0, cost=COST._replace(base=4), grace=engine.grace),
            since=START,
        )
        for share in [*others, observer]:
            traffic(engine, share, 1)
        update = engine.scheduler.update_from_output

        def stalling(batch, output):
            end = engine.scheduler._passes[id(batch)][0].step.end
            if waiting and end > START + waiting[0][0] and any(name[0] == "/" for name in batch.num_scheduled_tokens):
                engine.clock.time = end + engine.scheduler._dispatcher.clock.lead + waiting.pop(0)[1]
            return update(batch, output)

        engine.scheduler.update_from_output = stalling
        engine.run()
        assert engine.scheduler._dispatcher.clock.stalls == len(stalls) and not engine.scheduler._dispatcher.misses
        return own(engine, observer, not joined)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("observer", "company"), [("", []), ("a", [""])])
@pytest.mark.parametrize("joined", [False, True], ids=["apart", "together"])
def test_nor_do_they_on_a_clock_that_follows_the_pool_and_stalls(observer, company, mode, joined):
    stalls = [(40 * TICK, 50_000), (90 * TICK, 400_000)]
    first = following(observer, company, stalls, joined, **MODES[mode])
    assert len(first) == 30 and following(observer, [*company, "b"], stalls, joined, **MODES[mode]) == first


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("observer", "others"), [("", ["a", "b"]), ("a", ["", "b"])])
def test_joined_passes_hide_the_others_ticks_but_as_the_leaky_twin_show_their_rows(observer, others, mode):
    tables = {0: TABLE._replace(joined=True)}
    alone, beside = (transcript(observer, each, tables, **MODES[mode]) for each in ([], others))
    assert alone != beside and all(alone[name][0] == beside[name][0] for name in alone)


@pytest.mark.parametrize("mode", MODES)
def test_blocks_change_hands_on_a_reload_whatever_the_shares_hold(mode):
    tables = {0: TABLE, 60 * TICK: table(a=0.25, b=0.1, c=0.4), 90 * TICK: table(a=0.25), 120 * TICK: TABLE}
    assert transcript("a", ["", "b", "c"], tables, **MODES[mode]) == transcript("a", [], tables, **MODES[mode])
    assert transcript("", ["a", "b", "c"], tables, **MODES[mode]) == transcript("", [], tables, **MODES[mode])


@pytest.fixture(params=[False, True], ids=["apart", "together"])
def joined(request):
    return request.param


@pytest.fixture
def engine(request, joined):
    with Engine(configuration(**getattr(request, "param", {}))) as engine:
        assert engine.tell(table=table(joined, speculating=["b"], a=0.25, b=0.25), since=START).problem is None
        yield engine


@pytest.mark.parametrize("engine", MODES.values(), indirect=True)
def test_the_text_is_the_models_own_through_chunks_preemption_and_drafts(engine):
    prompts = {f"{share}{number}": prompt(number, 350) for share in ("", "a", "b") for number in range(6)}
    for name, tokens in prompts.items():
        engine.request(name, name[:-1], TICK, tokens, 200)
    engine.run()
    assert {name: engine.tokens(name) for name in prompts} == {name: alone(each, 200) for name, each in prompts.items()}


@pytest.mark.parametrize("engine", [{"drafts": True}], indirect=True)
def test_drafts_go_only_to_shares_that_may_speculate(engine):
    for share in ("", "a", "b"):
        engine.request(f"in {share}", share, TICK, prompt(0, 33), 20)
        engine.request(f"again in {share}", share, 40 * TICK, prompt(0, 33), 20)
    longest = {name: max(len(tokens) for _, tokens, _ in outputs) for name, outputs in engine.run().outputs.items()}
    assert longest == {name: 1 if name.endswith("a") else 1 + DRAFTS for name in longest}


def test_nobody_else_finds_or_evicts_a_shares_prefix(engine):
    def cached(share, seed=0):
        engine.outputs.clear()
        engine.request("r", share, engine.clock.time - START + TICK, prompt(seed, 810), 1)
        return engine.run().outputs["r"][0][0]["cached"]

    assert [cached("a"), cached("a"), cached("b"), cached("")] == [0, 800, 0, 0]
    assert not any(cached(share, seed) for share in ("", "b") for seed in range(1, 9))
    assert [cached("a"), cached("b"), cached("")] == [800, 0, 0]
    assert engine.scheduler.reset_prefix_cache() and cached("a") == 0
    assert sum(each.prefix_cache_stats.hits for each in engine.statistics) == 1600


def test_a_request_is_refused_or_cut_at_what_its_share_holds_and_blocks_nobody(engine):
    for name, length in (("too large", 1584), ("cut", 1580), ("behind", 10)):
        engine.request(name, "a", TICK, prompt(0, length), 10)
    engine.run()
    assert [(mark["ending"], mark["limit"]) for mark, *_ in engine.outputs["too large"]] == [("too_large", 1584)]
    assert (len(engine.tokens("cut")), len(engine.tokens("behind"))) == (4, 10)


def test_a_request_without_a_valid_stamp_runs_in_the_pool_with_no_marks(engine):
    engine.request("own", None, 0, prompt(0, 5), 3)
    assert [mark for mark, *_ in engine.run().outputs["own"]] == [{}] * 3


def test_a_closed_connection_ends_its_request_at_an_attempt_and_a_shutdown_at_once(engine):
    engine.request("closed", "a", TICK, prompt(0, 5), 500)
    engine.at(20 * TICK, engine.scheduler.finish_requests, ["closed"], RequestStatus.FINISHED_ABORTED)
    mark = engine.run().outputs["closed"][-1][0]
    assert (mark["time"] - START, mark["late"]) == (33 * TICK, True)
    for name, due in (("running", 40), ("held", 400)):
        engine.request(name, "a", due * TICK, prompt(0, 5), 500)
    for _ in range(20):
        engine.step()
    assert engine.scheduler.get_request_counts() == (1, 1)
    assert len(engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)) == 2
    assert engine.run().scheduler.get_request_counts() == (0, 0)


@pytest.mark.parametrize("engine", [{"tokenizer": True}, {"tokenizer": True, "asynchronous": True}], indirect=True)
@pytest.mark.parametrize("is_twin", [False, True])
def test_a_stop_string_ends_its_request_in_the_tick_that_completes_it(engine, is_twin, monkeypatch):
    if is_twin:
        monkeypatch.setattr(Scheduler, "_reaches_stop_string", lambda *arguments: False)
    text = alone(prompt(0, 5), 50)
    stop = engine.grammars.tokenizer.decode(text[8:10])[1:]
    engine.request("r", "a", TICK, prompt(0, 5), 50, stop=[stop])
    assert engine.run().tokens("r") == (text if is_twin else text[:10])


@pytest.mark.parametrize("engine", [{"tokenizer": True}, {"tokenizer": True, "asynchronous": True}], indirect=True)
def test_each_share_follows_its_own_grammar_from_its_own_compiler(engine):
    words = {"": "sparrow and wren", "a": "heron or crane", "b": "kestrel, a hawk"}
    for share, word in words.items():
        choice = StructuredOutputsParams(grammar=f'root ::= "{word}"')
        engine.request(word, share, TICK, prompt(0, 5), 30, structured_outputs=choice)
    engine.run()
    assert [engine.grammars.tokenizer.decode(engine.tokens(word)[:-1]) for word in words.values()] == [*words.values()]
    managers = [share.stock.structured_output_manager for share in engine.scheduler._all_shares()]
    compilers = [(each.backend if IS_OLDEST else each.backends["xgrammar"]).compiler for each in managers]
    assert len(set(map(id, compilers))) == 3 and all(compiler.get_cache_size_bytes() for compiler in compilers)


def test_the_control_port_answers_only_to_the_secret(engine):
    def post(body, path=CONTROL_PATH):
        connection = http.client.HTTPConnection("127.0.0.1", engine.port, timeout=30)
        connection.request("POST", path, body)
        response = connection.getresponse()
        return response.status, response.read()

    status, body = post(SEAL.close(Order(START, "n")))
    assert status == 200 and SEAL.open(Status, body).shares["a"].largest == 1584
    assert [post(b'1 0 {"table": null}')[0], post(b"", "/")[0]] == [403, 400]


@pytest.mark.parametrize(
    ("section", "name", "value", "cause"),
    [
        (None, "kv_transfer_config", object(), "connector"),
        (None, "kv_events_config", SimpleNamespace(enable_kv_cache_events=True), "KV events"),
        ("parallel_config", "pipeline_parallel_size", 2, "pipeline"),
        ("parallel_config", "data_parallel_size", 2, "experts across data-parallel ranks"),
        ("parallel_config", "enable_elastic_ep", True, "--enable-elastic-ep"),
        ("parallel_config", "enable_eplb", True, "--enable-eplb"),
        ("mamba_config", "enable_stochastic_rounding", True, "stochastic-rounding"),
        ("scheduler_config", "stream_interval", 2, "--stream-interval"),
        ("scheduler_config", "enable_chunked_prefill", False, "chunked-prefill"),
        ("speculative_config", "method", "suffix", "suffix"),
        ("scheduler_config", "max_num_queued_reqs", 0, "--max-num-queued-reqs"),
        ("scheduler_config", "max_num_queued_tokens", 1000, "--max-num-queued-tokens"),
        ("model_config", "runner_type", "pooling", "pooling"),
    ],
)
def test_what_cannot_be_isolated_is_refused_by_name(section, name, value, cause):
    config = configuration(drafts=True)
    object.__setattr__(getattr(config, section) if section else config, name, value)
    with pytest.raises(CannotIsolate, match=cause):
        Engine(config)


@pytest.mark.skipif(not IS_OLDEST, reason="later releases have no first model runner")
def test_the_first_model_runner_may_not_schedule_asynchronously(monkeypatch):
    config = configuration(asynchronous=True)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    with pytest.raises(CannotIsolate, match="--no-async-scheduling"):
        Engine(config)


@pytest.mark.parametrize(
    ("flag", "backend", "version", "drafts", "is_invariant"),
    [
        ("1", "TRITON_ATTN", None, False, True),
        ("1", "FLASH_ATTN", 2, False, True),
        ("0", "TRITON_ATTN", None, False, False),
        ("1", "FLASH_ATTN", 3, False, False),
        ("1", "FLASH_ATTN", None, False, False),
        ("1", "FLASHINFER", None, False, False),
        ("1", None, None, False, False),
        ("1", "TRITON_ATTN", None, True, False),
    ],
)
def test_only_kernels_that_are_known_to_honour_the_flag_count_as_invariant(
    flag, backend, version, drafts, is_invariant, monkeypatch
):
    config = configuration(drafts=drafts)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", flag)
    config.attention_config = AttentionConfig(backend=backend, flash_attn_version=version)
    with Engine(config) as engine:
        assert engine.tell().is_invariant == (is_invariant and not IS_OLDEST)


@pytest.mark.skipif(IS_OLDEST, reason="this vLLM never counts as invariant")
def test_in_invariant_mode_the_top_p_kernel_splits_a_row_alike_in_any_batch(monkeypatch):
    from vllm.v1.sample.ops import topk_topp_triton as kernels

    def splits():
        return {kernels.num_splits(rows, 132) for rows in range(1, 300)}

    # Triton is not installed here.
    helpers = {"cdiv": lambda a, b: -(-a // b), "next_power_of_2": lambda n: 1 << (n - 1).bit_length()}
    monkeypatch.setattr(kernels, "triton", SimpleNamespace(**helpers))
    monkeypatch.setattr(kernels, "num_splits", kernels.num_splits)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert len(splits()) > 1
    sampler.install()
    assert len(splits()) == 1


def test_an_unknown_field_of_the_outputs_stops_the_engine(monkeypatch):
    monkeypatch.setattr(merging, "_OUTPUT_FIELDS", set(EngineCoreOutputs.__struct_fields__) - {"outputs"})
    with pytest.raises(CannotIsolate, match=r"outputs have fields .* \(outputs\)"):
        Engine(configuration())


@pytest.mark.parametrize("engine", MODES.values(), ids=MODES, indirect=True)
def test_each_request_gets_its_own_logprobs_and_only_if_it_asked(engine):
    asked = {"pool/1": 1, "pool/2": None, "a/1": None, "b/1": None, "b/2": 1, "b/3": 1}
    for seed, (name, logprobs) in enumerate(asked.items()):
        share = name.partition("/")[0].replace("pool", "")
        engine.request(name, share, TICK, prompt(seed, 5), 10 + 3 * seed, logprobs=logprobs)
    # Its refusal is an output that no stock scheduler made.
    engine.request("too large", "a", 4 * TICK, prompt(0, 1584), 10, logprobs=1)
    engine.run()
    for seed, (name, logprobs) in enumerate(asked.items()):
        assert engine.logprobs[name] == [-token for token in alone(prompt(seed, 5), 10 + 3 * seed) if logprobs]
    assert engine.outputs["too large"] and not engine.logprobs["too large"]


def test_it_has_all_of_vllms_interface(engine):
    assert isinstance(engine.scheduler, Scheduler)
    assert [name for name in vars(SchedulerInterface) if name[0] != "_" and not hasattr(engine.scheduler, name)] == []
