"""Which features a request may use, by its tenant's policy and its backend."""

from partywall.gateway.refusal import invalid
from partywall.policy.plan import BackendPlan, TenantPlan

_UNSALTED = ("media", "structured_output", "grammar", "tools")
_UNBOUNDED = ("media", "grammar", "unbounded")


def check_features(features: dict[str, str], tenant: TenantPlan, backend: BackendPlan, flagged: bool) -> None:
    """`features` gives a field that uses each."""

    def refuse(names: tuple[str, ...], problem: str) -> None:
        for name in names:
            if name in features:
                raise invalid(features[name], problem)

    allowed = tenant.rules.requests
    if flagged or not allowed.logprobs:
        refuse(("logprobs",), "is not allowed by this tenant's policy (requests.logprobs), nor when padded")
    if not allowed.remote_media:
        refuse(("remote_media",), "must be inline data: this tenant's policy keeps the engine from fetching URLs")
    if backend.masked and not backend.dedicated:
        refuse(_UNBOUNDED, "is refused under windows and pacing: its size does not bound its cost")
    if backend.has_shares:
        refuse(("media", "unbounded"), "is refused under shares: its work in a step cannot be counted")
    if backend.config.secret_prefix:
        refuse(("moves_prefix",), "could displace or show the secret prefix that keeps this backend's tenants apart")
    if backend.refuses_unsalted(tenant, flagged):
        refuse(_UNSALTED, "would use an engine cache that no salt covers; see caching.unsalted_caches")
