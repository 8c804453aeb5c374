"""Turn a valid policy into its plan. A setting that cannot be enforced is refused here, never ignored."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from partywall.controls.core.demand import Costs
from partywall.controls.shares.core.table import POOL
from partywall.errors import UserError
from partywall.net.address import Address
from partywall.policy.plan import BackendPlan, Plan, TenantPlan
from partywall.policy.rules import SHARED_KEYS, FromReport, Rules
from partywall.policy.schema import Policy, Tenant
from partywall.policy.share_problems import share_problems
from partywall.textfile import read_text

Where = tuple[str | int, ...]
Problem = tuple[Where, str]
_SMALLEST_REQUEST = 128
_BLOCK = "serving_isolation_policy"


class PolicyProblems(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems


def resolve(policy: Policy, folder: Path) -> Plan:
    if problems := list(_naming_problems(policy)):
        raise PolicyProblems(problems)
    base = policy.serving_isolation_policy
    backends = [BackendPlan(backend, base, folder) for backend in policy.backends]
    named = [set(backend.config.tenants or ()) for backend in backends]
    offers = [_offered(config, backends, named) for config in policy.tenants]
    takers = Counter(backend for offered in offers for backend in offered)
    tenants, rates = {}, dict[float | FromReport, float]()
    for i, config in enumerate(policy.tenants):
        rules = _merge(base, config)
        if (rate := rules.metering.bits_per_query) not in rates:
            rates[rate] = _rate(rate, folder, _where(config, i, "metering", "bits_per_query"))
        tenants[config.name] = tenant = TenantPlan(config, rules, rates[rate])
        offered = offers[i]
        if tenant.share != POOL and not config.backends:
            # A stock engine that others use serves only ordinary tenants, unless it names this one.
            offered = [b for b in offered if b.has_shares or takers[b] == 1 or b.config.tenants] or offered
        for backend in offered:
            if _may_use(tenant, backend):
                tenant.backends.append(backend)
                backend.members.append(tenant)
    problems = [problem for i, tenant in enumerate(tenants.values()) for problem in _tenant_problems(tenant, i, policy)]
    problems += [problem for i, backend in enumerate(backends) for problem in _backend_problems(backend, i)]
    if problems := problems + list(_service_problems(policy)):
        raise PolicyProblems(list(dict.fromkeys(problems)))
    return Plan(policy, folder, tenants, backends)


def _offered(tenant: Tenant, backends: list[BackendPlan], named: list[set[str]]) -> list[BackendPlan]:
    if tenant.backends:
        return [backend for backend in backends if backend.name in tenant.backends]
    own = [backend for backend, names in zip(backends, named, strict=True) if tenant.name in names]
    return own or [backend for backend in backends if backend.config.tenants is None]


def _merge(base: Rules, tenant: Tenant) -> Rules:
    sections = {}
    for name in tenant.model_fields_set & Rules.model_fields.keys():
        own = getattr(tenant, name)
        sections[name] = getattr(base, name).model_copy(update={key: getattr(own, key) for key in own.model_fields_set})
    return base.model_copy(update=sections) if sections else base


def _where(tenant: Tenant, index: int, section: str, key: str) -> Where:
    overridden = key in getattr(tenant, section).model_fields_set
    return ("tenants", index, section, key) if overridden else (_BLOCK, section, key)


def _bits_in(findings: list[dict[str, Any]]) -> float:
    """Sum the findings' bits. Where a channel was measured again with more than two levels, the larger counts."""
    sized = {each["channel"]: float(each["bits"]["estimate"]) for each in findings if each.get("levels", 2) > 2}
    plain = [each for each in findings if each.get("levels", 2) == 2]
    return sum(
        max(float(each["bits"]["upper"]), 0 if each.get("variant") else sized.get(each["channel"], 0)) for each in plain
    )


def _rate(setting: float | FromReport, folder: Path, where: Where) -> float:
    if not isinstance(setting, FromReport):
        return setting
    try:
        report = json.loads(read_text(folder / setting.report))
        findings = [finding for finding in report["channels"] if finding["observer"] != "watcher"]
        if report["simulated"] or report["run"]["settings"]["sham"]:
            problem = "that report is of a simulated engine or a sham run"
        elif not {"batching", "arrival"} & {finding["channel"] for finding in findings}:
            problem = "that report measured neither batching nor arrival"
        elif any(finding["verdict"] == "inconclusive" for finding in findings):
            problem = "that report is inconclusive"
        elif 0 < (bits := _bits_in(findings)) < 1000:
            return bits
        else:
            problem = "that report's bounds are out of range"
    except UserError as error:
        problem = str(error)
    except (ValueError, KeyError, TypeError):
        problem = f"{setting.report} is not a Partywall report"
    raise PolicyProblems([(where, problem)])


def _may_use(tenant: TenantPlan, backend: BackendPlan) -> bool:
    speculation = backend.config.speculation
    if not tenant.sensitive or speculation == "none":
        return True
    withholds_drafts = backend.has_shares and tenant.share != POOL
    accepts_drafts = tenant.rules.timing.speculative_decoding != "off_for_sensitive"
    return speculation == "private" and (withholds_drafts or accepts_drafts)


def _naming_problems(policy: Policy) -> Iterator[Problem]:
    for section, names in (
        ("tenants", [t.name for t in policy.tenants]),
        ("backends", [b.name for b in policy.backends]),
    ):
        first = {name: i for i, name in reversed(list(enumerate(names)))}
        yield from (((section, i, "name"), f"{name} is used twice") for i, name in enumerate(names) if first[name] != i)
    by_name = {backend.name: backend for backend in policy.backends}
    for i, tenant in enumerate(policy.tenants):
        for j, name in enumerate(tenant.backends or ()):
            if name not in by_name:
                yield ("tenants", i, "backends", j), f"there is no backend named {name}"
            elif (kept_for := by_name[name].tenants) is not None and tenant.name not in kept_for:
                yield ("tenants", i, "backends", j), f"{name} is kept for other tenants; add this one to its `tenants`"
    known, engines = {tenant.name for tenant in policy.tenants}, set()
    for i, backend in enumerate(policy.backends):
        for j, name in enumerate(backend.tenants or ()):
            if name not in known:
                yield ("backends", i, "tenants", j), f"there is no tenant named {name}"
        try:
            address = Address.parse(backend.url)
        except UserError as error:
            yield ("backends", i, "url"), str(error)
            continue
        engine = ("127.0.0.1" if address.host == "localhost" else address.host, address.port, address.prefix)
        if engine in engines:
            yield ("backends", i, "url"), "another backend has the same URL; list each engine once"
        engines.add(engine)


def _tenant_problems(tenant: TenantPlan, i: int, policy: Policy) -> Iterator[Problem]:
    config, rules, base = tenant.config, tenant.rules, policy.serving_isolation_policy

    def at(section: str, key: str) -> Where:
        return _where(config, i, section, key)

    for section in config.model_fields_set & Rules.model_fields.keys():
        for key in getattr(config, section).model_fields_set & SHARED_KEYS:
            yield at(section, key), f"concerns every tenant; set it in {_BLOCK}"
    # An empty list is what revoking a last key leaves.
    if not ("keys" in config.model_fields_set or policy.identity.jwt or policy.identity.trusted_header):
        yield ("tenants", i), "has no keys, and there is no other way to identify it"
    if not tenant.backends:
        yield ("tenants", i), "has no eligible backend: each is kept for others, or speculates in a way it must avoid"
    scope = rules.caching.kv_cache_scope
    if config.share_group and (tenant.sensitive or scope != "per_tenant"):
        yield ("tenants", i, "share_group"), "needs a tenant that is not sensitive, with the scope per_tenant"
    if tenant.sensitive and scope == "shared" and "kv_cache_scope" in config.caching.model_fields_set:
        yield at("caching", "kv_cache_scope"), "a sensitive tenant never shares a cache"
    if base.caching.cross_tenant_prefix_sharing is False and (config.share_group or scope == "shared"):
        where = ("tenants", i, "share_group") if config.share_group else at("caching", "kv_cache_scope")
        yield where, "is forbidden by cross_tenant_prefix_sharing: false"
    if base.timing.pad_to_quantum == "all_requests" and not tenant.paced:
        yield at("timing", "pad_to_quantum"), "no tenant may opt out of all_requests: it would watch the others freely"
    if rules.timing.noise != "none" and not rules.metering.quota:
        yield at("timing", "noise"), "only slows an observer who averages, so it needs per_tenant_query_quota"
    if tenant.sensitive and rules.timing.speculative_decoding == "padded" and not tenant.padded:
        yield at("timing", "speculative_decoding"), "padded needs pad_to_quantum, which is none"
    if rules.timing.pad_until == "reply" and (tenant.paced or rules.timing.speculative_decoding == "padded"):
        yield at("timing", "pad_until"), "cannot be reply with all_requests or `speculative_decoding: padded`"
    if tenant.paced and rules.caching.show_cache_counters:
        yield at("caching", "show_cache_counters"), "would tell a paced tenant what its deadlines hide"
    if tenant.padded and rules.requests.logprobs:
        yield at("requests", "logprobs"), "cannot be padded: they follow the engine's chunks"
    requests = rules.requests
    for path in sorted(set(requests.pass_fields) & {*requests.drop_fields, *requests.refuse_fields}):
        yield at("requests", "pass_fields"), f"{path} is also in drop_fields or refuse_fields"
    has_slots = any(backend.abilities.partition == "slot" for backend in tenant.backends)
    if (tenant.masked or tenant.padded or tenant.follows_ticks or has_slots) and rules.scheduling.max_choices > 1:
        yield at("scheduling", "max_choices"), "must be 1 with padding, windows, shares or llama.cpp"
    for key in sorted({"share", "memory"} & config.scheduling.model_fields_set if tenant.share == POOL else ()):
        yield at("scheduling", key), "needs `sensitive: true`, and `sensitive_tenants: shares`"
    for backend in tenant.backends:
        if tenant.share != POOL and not (backend.has_shares or backend.dedicated):
            yield (
                at("scheduling", "sensitive_tenants"),
                f"shares need vLLM, and `control` on the backend {backend.name}",
            )
        if backend.has_shares and tenant.sensitive and tenant.share == POOL:
            yield at("scheduling", "sensitive_tenants"), f"must be shares, since {backend.name} has `control`"
        if backend.has_shares and tenant.paced:
            yield at("timing", "pad_to_quantum"), "all_requests is not for a backend with shares, which hide its load"
        if Costs(rules.timing, _SMALLEST_REQUEST).first_token() > backend.usable_seconds(tenant) + 1e-9:
            yield at("scheduling", "window" if tenant.turn else "shared_window"), "is too short for first_token"


def _backend_problems(backend: BackendPlan, i: int) -> Iterator[Problem]:
    config = backend.config
    if not backend.members:
        yield ("backends", i), "no tenant can use it"
        return
    if backend.needs_partition and not backend.can_partition:
        options = "dedicate it to one tenant with `tenants`, or opt in to `secret_prefix: true`"
        yield ("backends", i, "engine"), f"{config.engine} cannot partition its cache; {options}"
    if config.secret_prefix and backend.abilities.partition:
        yield ("backends", i, "secret_prefix"), f"{config.engine} has a real partition, which is used instead"
    if config.replicas > 1 and backend.abilities.partition == "slot" and backend.partitioned:
        yield ("backends", i, "replicas"), "slots belong to one llama-server; make each replica a backend of its own"
    if config.ranks and config.engine not in ("vllm", "sglang"):
        yield ("backends", i, "ranks"), f"{config.engine} has no data-parallel ranks that a request can name"
    if config.plugin and config.engine != "vllm":
        yield ("backends", i, "plugin"), "only vLLM has one"
    if config.slots and (shortage := backend.shortage(config.slots)):
        yield ("backends", i, "slots"), shortage
    if config.discover and (backend.masked or Address.parse(config.url).tls):
        yield ("backends", i, "discover"), "needs an http:// URL, and no windows or pacing, whose routes stay fixed"
    if config.models is not None and not config.models:
        yield ("backends", i, "models"), "is empty; leave it out to offer what the engine lists"
    yield from ((("backends", i, key), problem) for key, problem in share_problems(backend))


def _service_problems(policy: Policy) -> Iterator[Problem]:
    if (jwt := policy.identity.jwt) and jwt.jwks is None:
        if not _is_discoverable(jwt.issuer):
            yield ("identity", "jwt", "issuer"), "must be an https URL with no query, unless jwks is set"
    elif jwt and "://" in jwt.source:
        try:
            address = Address.parse(jwt.source.partition("?")[0])
            if not (address.tls or address.is_loopback):
                yield ("identity", "jwt", "jwks"), "must be https, or a file"
        except UserError as error:
            yield ("identity", "jwt", "jwks"), str(error)
    if isinstance(policy.store, str) and (problem := store_problem(policy.store)):
        yield ("store",), problem


def _is_discoverable(issuer: str) -> bool:
    try:
        address = Address.parse(issuer)
    except UserError:
        return False
    return address.tls or address.is_loopback


def store_problem(store: str) -> str | None:
    if store.strip() in ("", ":memory:"):
        return "must be a file: a store that forgets would refill every budget"
    if "://" in store and store.partition("://")[0] not in ("redis", "rediss", "valkey", "valkeys"):
        return "must be a file, or a redis:// or rediss:// URL"
    return None
