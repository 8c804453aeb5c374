"""Images, adapters and newer releases, over vLLM's real schedulers."""

import argparse
import sys

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.scheduler import Scheduler

from partywall.vllm import arguments, merging, plugin
from partywall.vllm.settings import CannotIsolate
from tests.in_vllm.engine import COST, START, Engine, alone, configuration, prompt, table

SIZE = 64


@pytest.fixture
def seeing(monkeypatch):
    """Each stock scheduler has an encoder, whose cache holds three images."""
    initialise = Scheduler.__init__

    def with_an_encoder(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        self.max_num_encoder_input_tokens, self.encoder_cache_manager = 3 * SIZE, EncoderCacheManager(3 * SIZE)

    monkeypatch.setattr(Scheduler, "__init__", with_an_encoder)


def images(*names):
    places = (PlaceholderRange(8 + number * (SIZE + 8), SIZE) for number in range(len(names)))
    return [
        MultiModalFeatureSpec(data=None, modality="image", identifier=name, mm_position=place)
        for name, place in zip(names, places, strict=True)
    ]


def run(victims, joined=False, asynchronous=False, observer="b"):
    with Engine(configuration(asynchronous)) as engine:
        engine.tell(table=table(joined, a=0.3, b=0.3)._replace(cost=COST._replace(image=4.0)), since=START)
        for number, names in enumerate(victims):
            at, text = 20_000 + 30_000 * number, prompt(number, 240)
            engine.at(at - 15_000, engine.request, f"victim-{number}", "a", at, text, 4, images=images(*names))
        for number in range(3):
            at, text = 100_000 + 150_000 * number, prompt(50 + number, 160)
            engine.at(
                at - 15_000, engine.request, f"own-{number}", observer, at, text, 6, images=images("x", f"y{number}")
            )
        return engine.run()


@pytest.mark.parametrize("observer", ["b", ""], ids=["a share", "the pool"])
@pytest.mark.parametrize(("joined", "asynchronous"), [(False, False), (False, True), (True, False)])
def test_an_observer_sees_the_same_whether_or_not_another_share_sends_images(seeing, joined, asynchronous, observer):
    quiet, busy = (
        run(each, joined, asynchronous, observer) for each in ([], [("x", "p", "q"), ("r", "s"), ("t", "x")])
    )
    for number in range(3):
        assert busy.outputs[f"own-{number}"] == quiet.outputs[f"own-{number}"]
        assert busy.tokens(f"victim-{number}") == alone(prompt(number, 240), 4)
    own = [[count for names, count in each.worker.encodings if "own-0" in names] for each in (quiet, busy)]
    assert joined or own[0] == own[1] == ([1, 1] if observer else own[0])


def test_a_share_pays_for_each_image_and_its_own_cache_spares_it_one(seeing):
    def spent(*victims):
        return run(victims).scheduler._dispatcher.spent["a"]

    assert spent(("p", "q"), ("r", "s")) > spent(("p", "q"), ("p", "q")) + 2 * 4.0 - 1 > spent((), ()) + 4 * 4.0 - 2


def test_adapters_must_all_have_a_slot_and_the_processors_cache_is_off(monkeypatch):
    for owner, name in ((EngineArgs, "from_cli_args"), (arguments.BaseRenderer, "__init__")):
        monkeypatch.setattr(owner, name, vars(owner)[name])
    monkeypatch.setenv("VLLM_PLUGINS", "")  # Or the arguments would load the whole plug-in, for the later tests too.
    arguments.install()

    def fitted(slots):
        return EngineArgs.from_cli_args(argparse.Namespace(enable_lora=True, max_loras=slots, lora_modules="abc"))

    assert fitted(3).mm_processor_cache_gb == 0
    with pytest.raises(CannotIsolate, match="--max-loras 3"):
        fitted(2)
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with pytest.raises(CannotIsolate, match="--lora-modules"):
        fitted(3)


def test_an_unknown_field_of_a_step_stops_only_the_joining_of_passes(monkeypatch):
    monkeypatch.delitem(merging._JOINS[merging.SchedulerOutput], "has_structured_output_requests")
    with Engine(configuration()) as engine:
        assert "has_structured_output_requests" in engine.tell(table=table(True, a=0.3), since=START).problem
        assert engine.tell(table=table(a=0.3), since=START).problem is None
        engine.request("one", "a", 50_000, prompt(1, 40), 3)
        assert len(engine.run().tokens("one")) == 3


def test_a_new_method_of_the_scheduler_is_missed_at_the_start(monkeypatch):
    monkeypatch.setattr(SchedulerInterface, "plan_ahead", lambda self: None, raising=False)
    with pytest.raises(CannotIsolate, match="plan_ahead"):
        Engine(configuration())


def test_a_module_that_has_moved_stops_only_an_engine_with_shares(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.setenv("PARTYWALL_CONTROL", "")
    plugin.register.__wrapped__()
    monkeypatch.setenv("PARTYWALL_CONTROL", "127.0.0.1:1")
    with pytest.raises(ImportError):
        plugin.register.__wrapped__()
