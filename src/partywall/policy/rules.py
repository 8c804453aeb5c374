"""The `serving_isolation_policy` block. A tenant can override all of it but `SHARED_KEYS`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from partywall.policy.values import Amount, Count, Duration, DurationOrZero, FieldPath, Percentage, Section
from partywall.wire.overrides import reason_not_to_pass

DAY = 86400.0
_LEAST_DEFINED_BITS, _DEFINED_BITS_PER_REQUEST = 10_000.0, 0.1
SHARED_KEYS = {
    "cross_tenant_prefix_sharing",
    "reuse_across_turns",
    "add_seeds",
    "shared_window",
    "guard",
    "lending",
    "batches",
    "overrun_allowance_bits",
    "stall_allowance_bits",
    "total_in_flight_mb",
}


class Caching(Section):
    kv_cache_scope: Literal["per_tenant", "per_user", "none", "shared"] = "per_tenant"
    """Who may reuse a cached prefix. Sensitive tenants and requests never share with another tenant."""
    cross_tenant_prefix_sharing: Annotated[
        Literal["false_for_sensitive", False], BeforeValidator(lambda value: False if value == "false" else value)
    ] = "false_for_sensitive"
    """`false` forbids share groups and the `shared` scope."""
    show_cache_counters: bool = False
    """Pass on `cached_tokens`. Even a tenant's own misses reveal eviction."""
    unsalted_caches: Literal["refused_for_sensitive", "allowed", "refused"] = "refused_for_sensitive"
    """Tools, structured output and images, where they would use a cache of a shared engine that no salt covers."""
    reuse_across_turns: bool = False
    """Under windows, keep a tenant's cache from one turn to the next. What it loses then shows the others' work."""


class Scheduling(Section):
    sensitive_tenants: Literal["isolated_batches", "shares", "shared"] = "isolated_batches"
    """Without a dedicated backend: a window for `isolated_batches`, and a part of every step for `shares`."""
    share: Percentage = 0.1
    """A sensitive tenant's part of the engine, under `shares`. The rest is the pool. With no pool, it is a weight."""
    memory: Percentage | None = None
    """A sensitive tenant's part of the KV blocks, under `shares`. Unset: its `share`."""
    lending: bool = True
    """Let steps follow the pool's work, so the sensitive tenants learn the pool's load. False fixes the tick."""
    batches: Literal["auto", "apart", "together"] = "auto"
    """Whether a share has forward passes of its own. `auto`: yes, unless the engine is shown to be batch-invariant."""
    ordering_leak_mitigation: bool | Literal["bursts"] = "bursts"
    """Replies start in the order of their requests: those sent within one quantum, or with `true` all of them."""
    window: Duration = 5.0
    """A sensitive tenant's turn."""
    shared_window: Duration = 15.0
    """Everyone else's turn."""
    guard: Duration | None = None
    """The idle end of each turn. Unset: a tenth of the shortest turn, at most 200ms."""
    lanes: Annotated[Count, Field(le=65536)] | None = None
    """Concurrent requests per tenant. Unset: 4 under windows or pacing, otherwise 256."""
    max_queued: Annotated[int, Field(ge=0)] = 256
    """Requests that may wait for a lane."""
    max_prompt_kb: Amount | None = None
    """The request's size as compact JSON. Unset: 16 under windows or pacing, otherwise 16384."""
    max_tokens: Count | None = None
    """Unset: 1024 under windows or pacing, otherwise no cap."""
    max_choices: Annotated[Count, Field(le=128)] = 1
    """The largest `n`, times the number of prompts."""


class Timing(Section):
    pad_to_quantum: Literal["sensitive_requests", "none", "all_requests"] = "sensitive_requests"
    """`sensitive_requests` pads against a watcher; `all_requests` also paces against a co-tenant."""
    pad_until: Literal["auto", "deadline", "reply"] = "auto"
    """`reply` ends padding with the reply. `auto` is `deadline` under windows, pacing or padded speculation."""
    speculative_decoding: Literal["off_for_sensitive", "padded", "allowed"] = "off_for_sensitive"
    """Whether a sensitive tenant may use a backend with `speculation: private`."""
    quantum: Duration = 0.05
    """The time between frames."""
    first_token: Duration = 0.4
    """The first deadline is `first_token` + `per_prompt_kb` x size."""
    per_prompt_kb: DurationOrZero = 0.2
    per_token: Duration = 0.05
    noise: Literal["none"] | Duration = "none"
    """The largest random delay. It needs a quota."""
    frame_bytes: Annotated[int, Field(ge=128, le=65536)] = 512
    round_frames: Annotated[Count, Field(le=1024)] = 8
    """A padded reply lasts a multiple of this many frames."""
    bytes_per_token: Annotated[Count, Field(le=16)] = 3
    """The text released each `per_token`, on engines that merge tokens into chunks."""


class Quota(Section):
    requests: Count = 100_000
    tokens: Count | None = None
    per: Duration = DAY


class RateLimit(Section):
    requests: Count
    per: Duration = 60.0


class FromReport(Section):
    report: str
    """An audit's report.json. The sum of its co-tenant channels' upper bounds is used."""


class Metering(Section):
    per_tenant_query_quota: Literal["enforced", "none"] | Quota = "enforced"
    """`enforced` is 100,000 requests a day."""
    rate_limit: RateLimit | None = None
    leakage_budget_bits: Literal["defined", "none"] | Amount = "defined"
    """`defined` is a tenth of a bit for each request of the quota, and 10,000 bits at least."""
    leakage_period: Duration = DAY
    bits_per_query: Amount | FromReport = 1.0
    """The estimated cost of an unmasked query beside a sensitive tenant."""
    overrun_allowance_bits: Annotated[Amount, Field(ge=32)] = 2000.0
    """Per backend with windows, per `leakage_period`."""
    stall_allowance_bits: Amount = 2000.0
    """Under shares: what one source of stalls, pauses or outages may show in a `leakage_period`."""
    when_spent: Literal["refuse", "alert"] = "refuse"
    """`alert` counts and warns, and goes on serving, when a budget of bits or the `enforced` quota is spent."""

    @property
    def bound(self) -> float | None:
        """Returns the budget in bits if it is enforced, and otherwise None."""
        return self.budget if self.when_spent == "refuse" else None

    @property
    def quota(self) -> Quota | None:
        setting = self.per_tenant_query_quota
        return setting if isinstance(setting, Quota) else Quota() if setting == "enforced" else None

    @property
    def budget(self) -> float | None:
        setting = self.leakage_budget_bits
        if setting == "defined":
            return max(_LEAST_DEFINED_BITS, _DEFINED_BITS_PER_REQUEST * self.requests_a_period)
        return None if setting == "none" else setting

    @property
    def requests_a_period(self) -> float:
        """Returns how many requests the quota allows in one `leakage_period`, or 0 if there is no quota."""
        return self.quota.requests * max(1.0, self.leakage_period / self.quota.per) if self.quota else 0.0


def _not_owned(path: str) -> str:
    if reason := reason_not_to_pass(path):
        raise ValueError(f"cannot be passed: {reason}")
    return path


class Requests(Section):
    logprobs: bool = False
    """Their values can vary with batch and cache state."""
    remote_media: bool = False
    """Let the engine fetch image URLs."""
    add_seeds: bool = True
    """Give each request on a shared engine a seed. False does so only under shares, windows and pacing."""
    unknown_fields: Literal["auto", "drop", "refuse"] = "auto"
    """Auto passes new fields and new types of value to a tenant's own engines, and drops them elsewhere."""
    pass_fields: tuple[Annotated[FieldPath, AfterValidator(_not_owned)], ...] = ()
    """Dotted paths, never of a field that the gateway owns."""
    drop_fields: tuple[FieldPath, ...] = ()
    refuse_fields: tuple[FieldPath, ...] = ()


class Limits(Section):
    in_flight_mb: Amount = 64.0
    """A tenant's requests in the gateway's memory, and as much again for its replies."""
    total_in_flight_mb: Amount = 256.0
    """The same for all tenants together."""
    connections: Count = 1024
    """A tenant's open connections to one process."""
    unmetered_replies_per_second: Amount = 20.0
    """Refusals, model lists and health probes. Those beyond five seconds' worth are delayed."""


class Rules(Section):
    caching: Caching = Caching()
    scheduling: Scheduling = Scheduling()
    timing: Timing = Timing()
    metering: Metering = Metering()
    requests: Requests = Requests()
    limits: Limits = Limits()
