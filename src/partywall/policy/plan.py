"""A policy with every default, override and consequence worked out. The gateway and `check` both read this."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from partywall.controls.partition.core.salts import Scope
from partywall.controls.shares.core.backoff import Backoff, backoff_within, least_bits
from partywall.controls.shares.core.constants import SHORTEST_OUTAGE
from partywall.controls.shares.core.messages import microseconds
from partywall.controls.shares.core.prices import delay_choices, outage_choices
from partywall.controls.shares.core.step_cost import StepCost, Work
from partywall.controls.shares.core.table import POOL, Share, Table, usual_tick
from partywall.net.address import Address
from partywall.policy.engines import ABILITIES, STAMPED_ROUTES, Abilities
from partywall.policy.rules import Rules
from partywall.policy.schema import Backend, Policy, StepTimes, Tenant, Ticks
from partywall.wire.overrides import FieldRules
from partywall.wire.routes import TOKENISING_ROUTES

Charge = Literal["free", "slips", "declared"]
SHARED_TURN = ""
MASKED_MAX_TOKENS = 1024
# On a private replica only canaries use the pool. While the clock follows the pool, the shares get its idle time too.
_PRIVATE_TIME, _PRIVATE_TIME_WITH_A_TICK, _PRIVATE_MEMORY = 0.5, 0.9, 0.95
_TEMPLATE_TOKENS = 512


def step_cost(step: StepTimes) -> StepCost:
    terms = step.base_ms, step.floor_ms, step.token_ms, step.sequence_ms, step.context_ms, step.attention_ms
    return StepCost(*terms, step.curve, step.chunk_ms, step.chunk_floor_ms, step.image_ms)


def step_terms(cost: StepCost) -> dict[str, object]:
    """Returns the cost under a policy's keys. This is the inverse of `step_cost`."""
    terms: dict[str, object] = {f"{name}_ms": value for name, value in cost._asdict().items() if name != "curve"}
    return terms | {"curve": [[int(tokens), ms] for tokens, ms in cost.curve]} if cost.curve else terms


def _scaled(shares: dict[str, Share], time: float, memory: float) -> dict[str, Share]:
    """Divide the fractions `time` and `memory` of the engine among the shares, with their sizes as weights."""
    all_time = sum(share.fraction for share in shares.values())
    all_memory = sum(share.memory or share.fraction for share in shares.values())
    return {
        name: share._replace(
            fraction=time * share.fraction / all_time, memory=memory * (share.memory or share.fraction) / all_memory
        )
        for name, share in shares.items()
    }


@dataclass(eq=False)
class TenantPlan:
    config: Tenant
    rules: Rules
    bits_per_query: float
    backends: list["BackendPlan"] = field(default_factory=list)

    @cached_property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def sensitive(self) -> bool:
        return self.config.sensitive

    @cached_property
    def paced(self) -> bool:
        return self.rules.timing.pad_to_quantum == "all_requests"

    @cached_property
    def padded(self) -> bool:
        return self.paced or (self.sensitive and self.rules.timing.pad_to_quantum == "sensitive_requests")

    @cached_property
    def pads_to_deadline(self) -> bool:
        timing = self.rules.timing
        needs_deadlines = self.masked or timing.speculative_decoding == "padded"
        return timing.pad_until == "deadline" or (timing.pad_until == "auto" and needs_deadlines)

    @cached_property
    def turn(self) -> str:
        isolated = self.sensitive and self.rules.scheduling.sensitive_tenants == "isolated_batches"
        return self.name if isolated else SHARED_TURN

    @cached_property
    def share(self) -> str:
        """Returns the name of the share that the tenant runs in on a backend with shares: its own, or the pool."""
        return self.name if self.sensitive and self.rules.scheduling.sensitive_tenants == "shares" else POOL

    @cached_property
    def may_get_drafts(self) -> bool:
        """Returns whether its share may speculate. Padding follows the ticks there, so it hides no accepted drafts."""
        return self.share == POOL or self.rules.timing.speculative_decoding == "allowed"

    @cached_property
    def follows_ticks(self) -> bool:
        return any(backend.has_shares for backend in self.backends)

    @cached_property
    def sees_numerics(self) -> bool:
        """Returns whether the text of this tenant's replies can show it the work of a share."""
        return any(backend.joins_unchecked for backend in self.backends)

    @cached_property
    def may_have_deadlines(self) -> bool:
        return self.paced or self.follows_ticks

    @cached_property
    def masked(self) -> bool:
        return any(backend.masked for backend in self.backends)

    @cached_property
    def party(self) -> str:
        """Only this party's load and failures may move the tenant's requests. "" is all the ordinary tenants."""
        return self.name if self.sensitive else ""

    @cached_property
    def keeps_its_route(self) -> bool:
        """Under windows or pacing a tenant stays on one replica, since a move would show the load that they hide."""
        return self.masked

    def bytes_in_flight(self, even_share: int) -> tuple[int, int]:
        """Returns the tenant's reserved bytes and its limit. A masked or sensitive tenant never borrows memory."""
        limit = int(self.rules.limits.in_flight_mb * (1 << 20))
        if self.masked:
            limit = min(limit, max(even_share, 2 * self.lanes * self.max_bytes))
        return limit if self.masked or self.sensitive else min(limit, even_share), limit

    @cached_property
    def lanes(self) -> int:
        return self.rules.scheduling.lanes or (4 if self.masked else 256)

    @cached_property
    def max_bytes(self) -> int:
        return int(1024 * (self.rules.scheduling.max_prompt_kb or (16 if self.masked else 16384)))

    @cached_property
    def max_tokens(self) -> int | None:
        return self.rules.scheduling.max_tokens or (MASKED_MAX_TOKENS if self.masked else None)

    def scope(self, user: str = "", flagged: bool = False) -> Scope | None:
        """Returns the cache partition that a request uses, or None if no later request may reuse its prompt."""
        kind = self.rules.caching.kv_cache_scope
        if kind == "none":
            return None
        if kind == "per_user":
            return ("user", self.name, user)
        if not (self.sensitive or flagged):
            if self.config.share_group:
                return ("group", self.config.share_group)
            if kind == "shared":
                return ("shared",)
        return ("tenant", self.name)

    @cached_property
    def field_rules(self) -> FieldRules:
        rules = self.rules.requests
        # Where nothing is shared, a field that the gateway does not know can open no channel.
        is_alone = all(each.dedicated and not each.partitioned and not each.masked for each in self.backends)
        unknown = ("pass" if is_alone else "drop") if rules.unknown_fields == "auto" else rules.unknown_fields
        return FieldRules(unknown, rules.pass_fields, rules.drop_fields, rules.refuse_fields)

    @cached_property
    def protection(self) -> tuple[object, ...]:
        """A request that was admitted under one protection is not sent under another."""
        rules = self.rules
        isolation = self.sensitive, self.config.share_group, self.masked, self.share
        return *isolation, rules.caching, rules.timing, rules.requests

    @cached_property
    def cache_owner(self) -> Scope:
        """Returns the widest scope that this tenant's requests can have."""
        scope = self.scope()
        return scope if scope and scope[0] in ("group", "shared") else ("tenant", self.name)


@dataclass(eq=False)
class BackendPlan:
    config: Backend
    rules: Rules
    folder: Path = field(default_factory=Path)
    members: list[TenantPlan] = field(default_factory=list)
    group: str = ""
    """A discovered replica keeps the name of its backend in the policy here."""
    declared_url: str = ""
    _allotments: dict[int, dict[str, range]] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def address(self) -> Address:
        return Address.parse(self.config.url)

    def control_address(self, rank: int) -> Address:
        host, _, port = str(self.config.control).rpartition(":")
        return Address.parse(f"http://{host}:{int(port) + rank}")

    @cached_property
    def declared_models(self) -> dict[str, str]:
        models = self.config.models or {}
        return models if isinstance(models, dict) else {name: name for name in models}

    @cached_property
    def handling(self) -> tuple[object, ...]:
        """A request that was prepared for one handling is not sent under another."""
        config = self.config
        engine = self.address, config.engine, config.secret_prefix, config.slots, config.ranks, self.declared_models
        return *engine, self.partitioned, self.takes_flagged, self.hides_load, self.has_shares

    @cached_property
    def engine_id(self) -> str:
        """The id comes from the engine's address, so that renaming a backend changes nothing about its slots."""
        return hashlib.sha256(str(self.address).encode()).hexdigest()[:16]

    @cached_property
    def member_names(self) -> frozenset[str]:
        return frozenset(member.name for member in self.members)

    @cached_property
    def largest_request(self) -> int:
        return max(member.max_bytes for member in self.members)

    @cached_property
    def abilities(self) -> Abilities:
        return ABILITIES[self.config.engine]

    @cached_property
    def dedicated(self) -> bool:
        return len(self.members) == 1

    @cached_property
    def can_partition(self) -> bool:
        return bool(self.abilities.partition) or self.config.secret_prefix or not self.config.prefix_cache

    @cached_property
    def needs_partition(self) -> bool:
        finer = any(member.rules.caching.kv_cache_scope in ("per_user", "none") for member in self.members)
        return finer or len({member.cache_owner for member in self.members}) > 1

    @cached_property
    def partitioned(self) -> bool:
        """Returns whether any request depends on the cache partition, flagged requests included."""
        return self.needs_partition or (self.can_partition and not self.dedicated)

    @cached_property
    def expects_reuse(self) -> bool:
        return self.config.prefix_cache and any(member.scope() for member in self.members)

    @cached_property
    def has_shares(self) -> bool:
        return self.config.control is not None

    @cached_property
    def is_private(self) -> bool:
        """Returns whether every tenant here has a share, so that there is no pool to leave room for."""
        return self.has_shares and all(member.share != POOL for member in self.members)

    @cached_property
    def has_a_tick(self) -> bool:
        return bool(self.config.ticks and self.config.ticks.tick) or not self.rules.scheduling.lending

    @cached_property
    def joins_passes(self) -> bool:
        batches, is_checked = self.rules.scheduling.batches, bool(self.config.ticks and self.config.ticks.probe_digest)
        return self.has_shares and (batches == "together" or (batches == "auto" and is_checked))

    @cached_property
    def joins_unchecked(self) -> bool:
        """Returns whether a share's rows can change other tenants' text, which no budget pays for."""
        is_checked = bool(self.config.ticks and self.config.ticks.probe_digest)
        return self.joins_passes and not is_checked and bool(self.shares) and not self.dedicated

    @cached_property
    def shares(self) -> dict[str, Share]:
        owners = sorted((m for m in self.members if m.share != POOL and self.has_shares), key=lambda m: m.name)
        shares = {
            owner.name: Share(owner.rules.scheduling.share, owner.may_get_drafts, owner.rules.scheduling.memory or 0.0)
            for owner in owners
        }
        time = _PRIVATE_TIME_WITH_A_TICK if self.has_a_tick else _PRIVATE_TIME
        return _scaled(shares, time, _PRIVATE_MEMORY) if self.is_private else shares

    def verdict_seconds(self, size: int, most_tokens: int) -> float:
        """Returns how long after its hold a request of `size` bytes may learn that it has too many tokens."""
        # A token takes at least a byte, and a chat template adds some of its own.
        if size + _TEMPLATE_TOKENS < most_tokens or not (self.table and self.config.ticks):
            return 0.0
        pool = Work() if self.is_private else Work(self.config.ticks.step_tokens, 1, chunks=1)
        return (self.table.lead + 2 * self.table.length(pool)) / 1e6

    @cached_property
    def pool_size(self) -> float:
        """Returns the fraction of the engine that no sensitive tenant has reserved."""
        return 1 - sum(share.fraction for share in self.shares.values())

    @cached_property
    def table(self) -> Table | None:
        """Returns the scheduler's table of shares, or None if the backend is not calibrated."""
        if not (ticks := self.config.ticks):
            return None
        cost = step_cost(ticks.step)
        table = Table(
            tick=microseconds(ticks.tick or usual_tick(cost) / 1000) if self.has_a_tick else 0,
            cost=cost,
            shares=self.shares,
            grace=microseconds(ticks.holds[0]),
            backoff=self.backoffs[0],
            chunk_spacing=microseconds(ticks.chunk_spacing),
            joined=self.joins_passes,
            probe=ticks.probe_digest or "" if self.joins_passes else "",
        )
        if ticks.kv_tokens:
            held = ticks.kv_tokens * max(map(table.memory, table.parts), default=0)
            table = table._replace(context=int(min(held, ticks.context_tokens or held)))
        return table

    def with_ticks(self, ticks: Ticks) -> "BackendPlan":
        return replace(self, config=self.config.model_copy(update={"ticks": ticks}))

    @property
    def _sources(self) -> list[tuple[float, int, int]]:
        """Returns (an event's choices, period, least delay) for stalls and pauses, then outages, in microseconds."""
        ticks = self.config.ticks
        assert ticks
        period, step = microseconds(self.rules.metering.leakage_period), max(1.0, 1000 * step_cost(ticks.step).empty)
        delays = delay_choices(step, period), period, max(1, microseconds(min(ticks.holds)))
        return [delays, (outage_choices(step, period), period, SHORTEST_OUTAGE)]

    @cached_property
    def backoffs(self) -> list[Backoff]:
        sources = self._sources if self.config.ticks else []
        return [backoff_within(self.rules.metering.stall_allowance_bits, *source) for source in sources]

    @property
    def level_terms(self) -> object:
        """When these settings change, the back-off levels start again."""
        return self.table and self.table.cost, tuple(self.backoffs)

    @property
    def least_stall_allowance(self) -> float:
        return max(least_bits(*source) for source in self._sources)

    @cached_property
    def routes(self) -> tuple[str, ...]:
        if self.has_shares:
            return (*STAMPED_ROUTES, *TOKENISING_ROUTES)
        return self.abilities.partitioned_routes if self.partitioned else self.abilities.routes

    def why_not(self, route: str) -> str:
        if self.has_shares:
            return f"a request on the {route} route cannot be kept to a share; serve it from another backend"
        return f"{self.config.engine} cannot keep tenants' caches apart on the {route} route, so it is refused"

    @cached_property
    def probes_on_failure(self) -> bool:
        """Where load is hidden, a tenant's failure must not start a request. Shares have a probe of their own."""
        return not (self.masked or self.has_shares)

    def shows_lost_contact(self, is_public: bool, was_refused: bool) -> bool:
        """Returns whether a failed connection counts as lost contact. A refusal means that the engine is gone."""
        # Under shares only a public request's refusal counts, since no other failure may show its time.
        return (is_public and was_refused) if self.has_shares else (is_public or was_refused)

    def places(self, tenant: TenantPlan) -> range | None:
        """Returns the places in the engine that the tenant's turn has, or None if there are no windows."""
        return range(self.concurrency[tenant.turn]) if self.turns else None

    def usable_seconds(self, tenant: TenantPlan) -> float:
        """Returns how long one request of this tenant's can have the engine for."""
        return dict(self.turns)[tenant.turn] - self.guard if self.turns else math.inf

    @cached_property
    def turns(self) -> tuple[tuple[str, float], ...]:
        """Returns the cycle of windows as (whose turn, seconds), which is empty if there are no windows."""
        lengths = {
            member.turn: member.rules.scheduling.window if member.turn else self.rules.scheduling.shared_window
            for member in self.members
        }
        return tuple(sorted(lengths.items())) if len(lengths) > 1 else ()

    @cached_property
    def guard(self) -> float:
        return self.rules.scheduling.guard or min([0.2, *(length / 10 for _, length in self.turns)])

    @cached_property
    def all_paced(self) -> bool:
        return all(member.paced for member in self.members)

    @cached_property
    def masked(self) -> bool:
        return bool(self.turns) or any(member.paced for member in self.members)

    @cached_property
    def hides_load(self) -> bool:
        """Returns whether any tenant is promised that the others cannot tell how much it does."""
        return (self.masked or self.has_shares) and not self.dedicated

    @cached_property
    def adds_seeds(self) -> bool:
        is_wanted = self.rules.requests.add_seeds and self.abilities.one_random_stream and not self.dedicated
        return self.hides_load or is_wanted

    @cached_property
    def takes_flagged(self) -> bool:
        return self.config.speculation == "none" and (self.partitioned or self.dedicated)

    @cached_property
    def batch_mates(self) -> dict[str, list[TenantPlan]]:
        """Returns the members by turn. Those in one list can be in the engine together."""
        mates: dict[str, list[TenantPlan]] = {}
        for member in self.members:
            mates.setdefault(member.turn, []).append(member)
        return mates

    @cached_property
    def _sensitive_in_turn(self) -> dict[str, int]:
        return {turn: sum(member.sensitive for member in mates) for turn, mates in self.batch_mates.items()}

    def lets_finish(self, tenant: str, earlier: "BackendPlan") -> bool:
        """Returns whether a request that reached this engine under the `earlier` plan may go on under this one."""
        if tenant not in self.member_names:
            return not (self.dedicated or self.masked or self.has_shares)
        return earlier.has_shares or not self.has_shares

    def charge(self, observer: TenantPlan) -> Charge:
        if self.has_shares:
            return "slips"
        if self._sensitive_in_turn[observer.turn] == observer.sensitive:
            return "free"
        return "slips" if observer.paced else "declared"

    @cached_property
    def concurrency(self) -> dict[str, int]:
        """Returns the most requests in the engine at once, by turn. Deadlines must suit that load."""
        return {
            turn: sum(lanes) if self.all_paced else min(sum(lanes), self.config.slots or max(lanes))
            for turn, mates in self.batch_mates.items()
            for lanes in [[member.lanes for member in mates]]
        }

    def refuses_unsalted(self, tenant: TenantPlan, flagged: bool = False) -> bool:
        """Returns whether this request must stay out of the engine's caches that no salt covers."""
        rule = tenant.rules.caching.unsalted_caches
        protected = rule == "refused" or (rule == "refused_for_sensitive" and (tenant.sensitive or flagged))
        has_its_own = self.dedicated or tenant.name in self.shares
        return protected and self.abilities.unsalted_caches and not has_its_own

    def has_slots_apart(self, turn: str, slots: range | None, total: int) -> bool:
        """Returns whether no tenant of another turn can overwrite these slots."""
        allotted = self.allot_slots(total)
        return all(allotted[member.name] != slots for member in self.members if member.turn != turn)

    def allot_slots(self, total: int) -> dict[str, range]:
        """Returns each member's slots. Slots that stay with one cache owner also close the eviction channel."""
        if total not in self._allotments:
            self._allotments[total] = self._allot_slots(total)
        return self._allotments[total]

    def _allot_slots(self, total: int) -> dict[str, range]:
        claims: dict[Scope, list[TenantPlan]] = {}
        for member in sorted(self.members, key=lambda member: (not member.sensitive, member.name)):
            claims.setdefault(("tenant", member.name) if self.all_paced else member.cache_owner, []).append(member)
        owners = list(claims.values())
        if self.all_paced and sum(member.lanes for member in self.members) <= total:
            sizes = [owner[0].lanes for owner in owners]
        elif len(owners) <= total:
            sizes = [total // len(owners) + (i < total % len(owners)) for i in range(len(owners))]
        else:
            sensitive = sum(owner[0].sensitive for owner in owners)
            sizes = [1] * sensitive if sensitive < total else []
        slots: dict[str, range] = {}
        start = 0
        for position, owner in enumerate(owners):
            own = range(start, start + sizes[position] if position < len(sizes) else total)
            start = own.stop if position < len(sizes) else start
            slots |= {member.name: own for member in owner}
        return slots

    def shortage(self, total: int) -> str | None:
        """Returns the problem if `total` slots are too few. Under pacing, no tenant may queue behind another."""
        lanes = max(self.concurrency.values())
        if self.all_paced and lanes > total and not self.dedicated:
            return f"its tenants have {lanes} lanes but it has {total} slots; lower `lanes` or give the engine more"
        return None


@dataclass(eq=False)
class Plan:
    policy: Policy
    folder: Path
    """Relative paths in the policy start here."""
    tenants: dict[str, TenantPlan]
    backends: list[BackendPlan]
