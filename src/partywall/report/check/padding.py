"""What a watcher of a stream sees, in the words of `partywall check`."""

from partywall.policy.plan import BackendPlan, Openness, TenantPlan


def speculation_openness(backend: BackendPlan, tenant: TenantPlan) -> Openness:
    if backend.config.speculation == "none":
        return "closed", "its backends do not speculate, as declared"
    if backend.has_shares and not tenant.may_get_drafts:
        return "closed", "its share gets no drafts"
    if backend.has_shares:
        return "open", "its share gets drafts, and a reply's duration shows how many were accepted"
    if tenant.padded and tenant.rules.timing.pad_until == "reply":
        return (
            "open",
            f"{backend.name} speculates, and a reply's duration shows how many drafts were accepted",
        )
    if tenant.padded:
        return "bounded", "padded: a watcher sees only the rounded length, which grows if the engine is late"
    return "open", f"{backend.name} speculates, and the stream is not padded"


def length_openness(backend: BackendPlan, tenant: TenantPlan) -> Openness:
    if tenant.padded and (backend.has_shares or tenant.rules.timing.pad_until == "reply"):
        return "bounded", "padded: a watcher sees the rounded duration, which follows its own cache hits and load"
    if tenant.padded:
        return "bounded", "padded: a watcher sees only the rounded length"
    return "open", "the stream is not padded"
