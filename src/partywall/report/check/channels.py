"""Every channel, and its state for one tenant on one backend. `check` and the threat model both print this table.

Invariant: `closed` and `bounded` have no exception. A would-be exception is listed as a channel of its own.
"""

from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from partywall.controls.shares.core.table import POOL
from partywall.policy.plan import BackendPlan, TenantPlan

Openness = tuple[Literal["closed", "bounded", "open"], str]
"""The pair is a channel's state for one tenant, and the reason for that state."""


class Neighbours:
    """This counts who shares what on one backend, once for all the backend's tenants."""

    def __init__(self, backend: BackendPlan, has_other_tenants: bool) -> None:
        """`has_other_tenants` says whether the whole policy has several tenants, on any backends."""
        self.backend, self.has_other_tenants = backend, has_other_tenants
        self.cache_users = Counter(member.cache_owner for member in backend.members)
        self.slots = backend.allot_slots(backend.config.slots) if backend.config.slots else {}
        self.slot_users = Counter(self.slots.values())
        self._unmetered = Counter(member.turn for member in backend.members if not self._is_metered(member))

    def is_alone_in_its_turn(self, tenant: TenantPlan) -> bool:
        return len(self.backend.batch_mates[tenant.turn]) == 1

    def others_are_metered(self, tenant: TenantPlan, in_its_turn: bool = False) -> bool:
        unmetered = self._unmetered[tenant.turn] if in_its_turn else self._unmetered.total()
        return unmetered == (not self._is_metered(tenant))

    def _is_metered(self, observer: TenantPlan) -> bool:
        return self.backend.charge(observer) == "slips" and observer.rules.metering.bound is not None


def _cache(on: Neighbours, tenant: TenantPlan) -> Openness:
    config = on.backend.config
    if not config.prefix_cache:
        return "closed", "reuse is off in the engine; canaries check it"
    if (users := on.cache_users[tenant.cache_owner]) > 1:
        return "open", f"{users} tenants share this cache, by choice"
    if config.router_follows == "prompts":
        return "open", "the router follows prompts, so a guess's replica shows whether the guess was right"
    if config.first_tier_tokens == 0:
        return "open", "with `first_tier_tokens: 0`, no second cache tier is checked"
    return "closed", f"by {on.backend.abilities.partition or 'secret prefix'}; canaries check it"


def _grammar_cache(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend = on.backend
    if not backend.abilities.unsalted_caches:
        return "closed", "this engine has none"
    if tenant.name in backend.shares:
        return "closed", "its share compiles grammars into a cache of its own"
    if (backend.config.plugin or backend.refuses_unsalted(tenant)) and on.cache_users[tenant.cache_owner] > 1:
        return "open", "tenants that share a prefix cache share this one too"
    if backend.config.plugin:
        return "closed", "Partywall's plug-in gives each salt a cache of its own"
    if backend.refuses_unsalted(tenant):
        return "closed", "tools and structured output are refused, unless the engine has Partywall's plug-in"
    cure = "; install Partywall's plug-in, and set `plugin: true`" * (backend.config.engine == "vllm")
    return "open", f"schemas and tools are compiled into a cache that no request can salt{cure}"


def _media_cache(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend = on.backend
    if not backend.abilities.unsalted_caches:
        return "closed", "this engine has none"
    if backend.hides_load and not backend.has_shares:
        return "closed", "images are refused"
    if on.cache_users[tenant.cache_owner] > 1:
        return "open", "tenants that share a prefix cache share this one too"
    if backend.has_shares:
        return "closed", "the scheduler salts every image, and the API server keeps none"
    if backend.refuses_unsalted(tenant):
        return "closed", "images are salted on vLLM's chat route, and refused elsewhere"
    return "open", "images are salted only on vLLM's chat route"


def _eviction(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend = on.backend
    if not backend.expects_reuse:
        return "closed", "nothing is reused"
    if tenant.name in backend.shares:
        return "closed", "its share has KV blocks of its own"
    if backend.has_shares:
        return "open", "the pool's tenants can push out each other's entries"
    if backend.abilities.partition == "slot" and on.slots and on.slot_users[on.slots[tenant.name]] == 1:
        return "closed", "it has slots of its own"
    if on.is_alone_in_its_turn(tenant) and backend.abilities.partition and not backend.rules.caching.reuse_across_turns:
        return "closed", "no other tenant keeps a prompt across its turn"
    if on.others_are_metered(tenant):
        return "bounded", "pacing hides hits and misses alike"
    if backend.abilities.partition == "slot" and not on.slots:
        return "open", "closed if each tenant has a slot of its own; declare `slots` to have that checked"
    return "open", "it can push other tenants' entries out of the cache, which they can time"


def _loaded_models(on: Neighbours, tenant: TenantPlan) -> Openness:
    if on.backend.has_shares:
        return "closed", "every adapter has a slot, so none is ever pushed out"
    if len(set(on.backend.declared_models.values())) == 1:
        return "closed", "the backend serves one model, as declared"
    if on.others_are_metered(tenant):
        return "bounded", "pacing hides the time that a model or an adapter takes to load"
    return "open", "if the engine swaps models or adapters, a load shows; closed if `models` names only one"


def _draft_pool(on: Neighbours, tenant: TenantPlan) -> Openness:
    if on.backend.config.speculation == "shared_pool":
        return "open", f"{on.backend.name} shares drafts between requests"
    return "closed", "the policy says that the engine shares no drafts between requests"


def _load(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend, metering = on.backend, on.backend.rules.metering
    if backend.has_shares:
        return _load_in_a_share(on, tenant)
    if on.is_alone_in_its_turn(tenant) and metering.when_spent == "alert":
        return "open", "windows: only overruns show, but with `when_spent: alert` no bound holds"
    if on.is_alone_in_its_turn(tenant):
        bits = metering.overrun_allowance_bits
        return "bounded", f"windows: only overruns show, up to {bits:,g} bits a period (proved)"
    if on.others_are_metered(tenant, in_its_turn=True):
        return "bounded", "pacing: timing tells each co-tenant at most its budget a period (proved)"
    if backend.all_paced:
        return "open", "paced, but a co-tenant's slips come out of no budget"
    noise = "; noise only slows an observer" if tenant.rules.timing.noise != "none" else ""
    return "open", f"its requests are batched with other tenants' on {backend.name}{noise}"


def _load_in_a_share(on: Neighbours, tenant: TenantPlan) -> Openness:
    if tenant.share == POOL:
        return "open", f"it is in the pool of {on.backend.name}, whose tenants see each other"
    if on.backend.joins_unchecked:
        return "open", "its share hides its work from the clock, but other tenants' text shows that work"
    if not on.others_are_metered(tenant):
        cause = "a co-tenant has no budget, or `when_spent: alert`"
        return "open", f"its share hides its work, but no bound holds on what slips and stalls show: {cause}"
    return "bounded", "shares: only slips and stalls show, and a budget and an allowance bound them (proved)"


def _numerics(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend = on.backend
    if on.is_alone_in_its_turn(tenant):
        return "closed", "no other tenant's rows run in its window"
    if tenant.name not in backend.shares:
        return "open", "its rows share forward passes with other tenants' rows, and can change their text"
    if backend.joins_unchecked:
        return "open", "`batches: together` on an engine not shown to be invariant: its rows change others' text"
    if backend.joins_passes:
        return "closed", "the engine passed the check for batch invariance, which canaries repeat (measured)"
    return "closed", "its rows run in forward passes of their own"


def _random_stream(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend, config = on.backend, on.backend.config
    if not backend.abilities.one_random_stream:
        return "closed", "this engine gives each request a random stream of its own"
    if backend.has_shares:
        return "closed", "every request has a seed"
    if not backend.adds_seeds:
        return "open", "with `add_seeds: false`, a sampled reply counts the tokens of others"
    if config.engine == "openai" or config.speculation != "none":
        return "open", "every request is sent a seed, but this engine or its drafter may ignore that"
    if backend.hides_load or config.plugin:
        return "closed", "every sampled request has a seed"
    if config.engine == "vllm":
        return "open", "requests have seeds, but on the Messages route those need `plugin: true`"
    return "open", "requests have seeds, but SGLang ignores them without --enable-deterministic-inference"


def _availability(on: Neighbours, tenant: TenantPlan) -> Openness:
    return "open", "if its load makes the engine unreachable or a canary late, the others see that, and pay nothing"


def _gateway(on: Neighbours, tenant: TenantPlan) -> Openness:
    if not on.has_other_tenants:
        return "closed", "this gateway has no other tenant"
    return "open", "other tenants can time the gateway's work for it; only a gateway of its own closes that"


def _speculation(on: Neighbours, tenant: TenantPlan) -> Openness:
    backend = on.backend
    if backend.config.speculation == "none":
        return "closed", "the policy says that its engines use no speculative decoding"
    if backend.has_shares and not tenant.may_get_drafts:
        return "closed", "its share gets no drafts"
    if not tenant.padded:
        return "open", f"{backend.name} speculates, and the stream is not padded"
    if backend.has_shares or not tenant.pads_to_deadline:
        return "open", "it gets drafts, and a reply's duration shows how many were accepted"
    return "bounded", "padded: a watcher sees only the rounded length, which grows if the engine is late"


def _token_length(on: Neighbours, tenant: TenantPlan) -> Openness:
    if not tenant.padded:
        return "open", "the stream is not padded"
    if on.backend.has_shares or not tenant.pads_to_deadline:
        return "bounded", "padded: a watcher sees when a reply starts and ends, which follows its cache hits and load"
    return "bounded", "padded: a watcher sees only the rounded length"


class Channel(NamedTuple):
    shows: str
    judge: Callable[[Neighbours, TenantPlan], Openness]
    audits: tuple[str, ...] = ()
    """These experiments of the audit measure the channel."""
    is_in_the_engine: bool = True
    """If true, an engine of the tenant's own closes the channel."""

    def state(self, on: Neighbours, tenant: TenantPlan) -> Openness:
        if self.is_in_the_engine and on.backend.dedicated:
            return "closed", f"no other tenant uses {on.backend.name}"
        return self.judge(on, tenant)


CHANNELS = {
    "cache": Channel("Whether a prompt was sent", _cache, ("cache",)),
    "grammar cache": Channel("Whether a schema or a tool was used", _grammar_cache, ("grammar",)),
    "media cache": Channel("Whether an image was sent", _media_cache, ("cache/image",)),
    "draft-pool": Channel("Whether a text was generated", _draft_pool, ("draft-pool",)),
    "eviction": Channel("How much was added to the cache", _eviction, ("eviction",)),
    "loaded models": Channel("Which model or LoRA adapter it has used", _loaded_models),
    "batching, arrival, priority": Channel("When and how hard it works", _load, ("batching", "arrival", "priority")),
    "ordering": Channel("The same, by the order of replies", _load, ("ordering",)),
    "numerics": Channel("The same, by rounding errors in others' text", _numerics, ("numerics",)),
    "random stream": Channel("How many tokens it has sampled", _random_stream, ("arrival/sampled-text",)),
    "availability": Channel("That its load has put the engine in trouble", _availability),
    "gateway process": Channel("When the gateway handles its requests", _gateway, is_in_the_engine=False),
    "speculation": Channel("To a watcher, how predictable its text is", _speculation, ("speculation",), False),
    "token-length": Channel("To a watcher, the lengths of its tokens", _token_length, ("token-length",), False),
}
