import json

import pytest

from partywall.errors import UserError
from partywall.policy.loading import load_policy
from partywall.policy.resolve import PolicyProblems
from partywall.report.check.assessment import assess
from tests.support.world import PACED, WINDOWS, backend, merged, plan_of, policy, tenant

WORDS_ONLY = """\
serving_isolation_policy:
  caching:
    kv_cache_scope: per_tenant
    cross_tenant_prefix_sharing: false_for_sensitive
  scheduling:
    sensitive_tenants: isolated_batches
    ordering_leak_mitigation: true
  timing:
    pad_to_quantum: sensitive_requests
    speculative_decoding: off_for_sensitive
  metering:
    per_tenant_query_quota: enforced
    leakage_budget_bits: defined
backends:
  - {name: main, url: "http://127.0.0.1:8000", engine: vllm}
tenants:
  - {name: clinic, sensitive: true, keys: [{env: CLINIC_KEY}]}
  - {name: blog, keys: [{env: BLOG_KEY}], scheduling: {lanes: 2}}
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "policy.yaml").write_bytes(text.encode(encoding))
    return load_policy(tmp_path / "policy.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_alone_load_with_defaults_and_overrides(tmp_path, encoding):
    plan = load(tmp_path, WORDS_ONLY.replace("\n", "\r\n"), encoding)
    assert plan.backends[0].turns == (("", 15), ("clinic", 5))
    assert [each.lanes for each in plan.tenants.values()] == [4, 2]
    assert plan.tenants["blog"].rules.metering.quota.requests == 100_000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kv_cache_scope", "kv_cache_scop", "line 3: .*did you mean kv_cache_scope"),
        ("per_tenant\n", "per-tenant\n", "line 3: .*did you mean per_tenant"),
        ("ordering_leak_mitigation: true", "quantum: 5ms", "line 7: .*belongs under timing"),
        ("ordering_leak_mitigation: true", "window: 5", "line 7: .*with its unit"),
        ("ordering_leak_mitigation: true", "window: 100ms", "line 7: .*too short"),
        ("enforced", "{request: 5}", "line 12: .*did you mean requests"),
        ("defined", "0", "line 13: .*greater than 0"),
        ("defined", "true", "line 13: .*must be a number"),
        ("leakage_budget_bits: defined", "bits_per_query: 0", "line 13: .*greater than 0"),
        (", engine: vllm", "", "line 15: .*engine: is required"),
        ("vllm", "ollama", "line 15: .*cannot partition"),
        ("sensitive: true", "sensitve: true", "line 17: .*did you mean sensitive"),
        ("{env: BLOG_KEY}", "{sha256: hunter2}", "line 18: .*64 hex digits$"),
        ("name: blog", "name: clinic", "line 18: .*used twice"),
        ("  timing:", "\ttiming:", "line 8: .*indent with spaces"),
        ("  timing:", "  caching:", "line 8: .*duplicate key"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, WORDS_ONLY.replace(old, new, 1))


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (policy(PACED, tenants=[tenant("a", timing={"pad_to_quantum": "none"})]), "opt out"),
        (policy({"timing": {"noise": "5ms"}, "metering": {"per_tenant_query_quota": "none"}}), "needs per_tenant"),
        (policy(sensitive=True, backends=[backend(speculation="private")]), "no eligible backend"),
        (
            policy(
                {"timing": {"speculative_decoding": "allowed"}},
                sensitive=True,
                backends=[backend(speculation="shared_pool")],
            ),
            "no eligible",
        ),
        (policy({"timing": {"speculative_decoding": "padded", "pad_to_quantum": "none"}}, sensitive=True), "needs pad"),
        (policy(tenants=[tenant("a", sensitive=True, share_group="g")]), "not sensitive"),
        (
            policy({"caching": {"cross_tenant_prefix_sharing": False}}, tenants=[tenant("a", share_group="g")]),
            "forbidden",
        ),
        (policy(PACED, backends=[backend(slots=5)]), "6 lanes but it has 5 slots"),
        (policy(merged(PACED, caching={"show_cache_counters": True})), "deadlines hide"),
        (policy(tenants=[tenant("a", scheduling={"shared_window": "1s"})]), "concerns every tenant"),
        (policy(backends=[backend(), backend() | {"name": "again"}]), "same URL"),
        (policy(store=":memory:"), "refill"),
    ],
)
def test_what_cannot_be_enforced_is_refused(document, cause):
    with pytest.raises(PolicyProblems, match=cause):
        plan_of(document)


UNMASKED = {"scheduling": {"sensitive_tenants": "shared"}}
DEDICATED = [backend("own", tenants=["victim"]), backend()]


@pytest.mark.parametrize(
    ("document", "batching", "eviction", "words"),
    [
        (policy(UNMASKED, sensitive=True), "open", "open", "ESTIMATED"),
        (policy(WINDOWS, sensitive=True), "bounded", "closed", "cost no bits"),
        (policy(merged(WINDOWS, caching={"reuse_across_turns": True}), sensitive=True), "bounded", "open", "no bits"),
        (
            policy(WINDOWS, sensitive=True, backends=[backend(engine="llama.cpp", slots=2)]),
            "bounded",
            "closed",
            "no bits",
        ),
        (policy(PACED, sensitive=True), "bounded", "bounded", "proved bound"),
        (
            policy(merged(PACED, metering={"leakage_budget_bits": "none"}), sensitive=True),
            "open",
            "open",
            "no leakage budget",
        ),
        (policy(sensitive=True, backends=DEDICATED), "closed", "closed", "cost no bits"),
    ],
)
def test_check_says_what_stays_open(document, batching, eviction, words):
    victim, prober = assess(plan_of(document))
    states = {name: state for name, (state, _) in victim.channels.items()}
    assert (states["cache"], states["batching, arrival, priority"], states["eviction"]) == (
        "closed",
        batching,
        eviction,
    )
    assert words in prober.terms["queries allowed"]


def test_bits_per_query_from_a_report(tmp_path):
    finding = {"channel": "batching", "observer": "co-tenant", "verdict": "none_detected", "bits": {"upper": 0.2}}
    report = {"simulated": False, "run": {"settings": {"sham": False}}, "channels": [finding]}
    document = policy({"metering": {"bits_per_query": {"report": "report.json"}}})
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert plan_of(document, tmp_path).tenants["prober"].bits_per_query == 0.2
    (tmp_path / "report.json").write_text(json.dumps(report | {"channels": [finding | {"verdict": "inconclusive"}]}))
    with pytest.raises(PolicyProblems, match="inconclusive"):
        plan_of(document, tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "YAML aliases"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)), "aliases"),
        ("tenants: &all [*all]", "YAML aliases"),
        ("#" * 8_000_001, "too large: it has over 8,000,000 characters"),
    ],
    ids=["nested aliases", "nested merges", "an alias in itself", "a large file"],
)
def test_a_policy_past_its_limits_is_refused_before_it_is_built(tmp_path, text, cause):
    (path := tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_policy(path)
