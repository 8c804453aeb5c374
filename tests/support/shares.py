"""A policy with shares, and a simulated engine that has the scheduler."""

from partywall.calibrate.proposals import write_into
from partywall.controls.shares.control import Shares
from partywall.policy.loading import load_policy
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.sim.shares import SchedulerSettings
from tests.support.world import EPOCH, backend, merged, policy, tenant

SECRET = b"a secret for the shares' tests"
TICKS = {
    "tick": "20ms",
    "hold": "70ms",
    "allowance": "40ms",
    "allowance_per_kb": "1ms",
    "grammar_allowance": "20ms",
    "step": {"base_ms": 2.6, "token_ms": 0.052, "sequence_ms": 0.31},
    "kv_tokens": 8192,
}
FOLLOWING = {name: value for name, value in TICKS.items() if name != "tick"}
FOLLOWING |= {"hold": "50ms", "spacing": "0.5ms", "chunk_spacing": "0.2ms"}
"""A step is as long as the pool's work in it."""
RULES = {"scheduling": {"sensitive_tenants": "shares", "share": "25%", "ordering_leak_mitigation": "bursts"}}


def shares_policy(sensitive=("victim", "other"), pool=("prober", "mate"), ticks=FOLLOWING, main=None, **sections):
    """`sensitive` may map names to their shares."""
    sizes = sensitive if isinstance(sensitive, dict) else dict.fromkeys(sensitive)
    tenants = [tenant(name, sensitive=True, scheduling={"share": size} if size else {}) for name, size in sizes.items()]
    settings = {"control": "main:8001", "check_every": "1d"} | ({"ticks": ticks} if ticks else {}) | (main or {})
    return policy(merged(RULES, **sections), tenants=[*tenants, *map(tenant, pool)], backends=[backend(**settings)])


def engine(secret=SECRET, epoch=EPOCH, sequences=64, is_invariant=False, **settings):
    scheduler = SchedulerSettings(secret, epoch, sequences, is_invariant=is_invariant)
    return SimApp(SimSettings(**{"cache_blocks": 512} | settings), scheduler)


def follows_the_batch(work):
    """The `rounding` of an engine with stock kernels."""
    return work.tokens, work.sequences


def replace_measured_ticks(path):
    """What was measured in real time follows the host's load, and would make the rest of a test follow it too."""
    measured = [each.name for each in load_policy(path).backends if each.config.ticks]
    assert measured
    write_into(path, {"backends": [{"name": name, "ticks": FOLLOWING | {"kv_tokens": 65536}} for name in measured]})


def link_of(w, name="main"):
    return w.control(Shares, name).link


def decisions(w, name="main"):
    """How many of each kind of event all the backend's tenants have seen."""
    return dict(link_of(w, name).events)
