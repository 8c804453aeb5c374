"""Draw `docs/fields.md` from the field tables: `python -m tools.field_table > docs/fields.md`."""

from partywall.wire.fields.walking import fields_of
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import EMPTY_LIST, MEDIA_DATA, MEDIA_URL, Dropped, Kinds, Refused, Using

HEAD = """# Fields

The gateway rebuilds every request and reply, and each field has a decision. This page is drawn from the code by
`python -m tools.field_table`. The fields come from the types of the `openai` and `anthropic` SDKs and from the
request models of vLLM, SGLang and llama.cpp. [The gateway](gateway.md#requests) says what becomes of any other, and
what a *feature* needs. A [policy](policy.md) can change a decision, but cannot pass a field marked *owned*.

A dotted path reaches into objects and through lists. `type=x` is an object of that type, and `*` is any text. A refused
field is dropped if its value asks for nothing, such as `false` or `[]`.
"""
OWN_REPLY = "only shapes the tenant's own reply"


def may_be_remote(decision):
    shape = decision.shape if isinstance(decision, Using) else decision
    return any(option in (MEDIA_URL, MEDIA_DATA) for option in (shape if isinstance(shape, tuple) else (shape,)))


def decisions(shape, passed):
    for path, decision in fields_of(shape):
        if isinstance(decision, (Dropped, Refused)):
            verb = type(decision).__name__ + (", owned" if decision.owned and passed == OWN_REPLY else "")
            if isinstance(decision, Refused) and decision.if_shared:
                verb += ", unless the engine is the tenant's own"
            yield path, verb, decision.reason.partition(";")[0]
        elif isinstance(decision, Kinds):
            for kind, feature in decision.passed.items():
                yield f"{path}={kind}", "Passed", f"needs the feature `{feature}`" if feature else passed
            for pattern, reason in decision.refused.items():
                yield f"{path}={pattern}", "Refused", reason.partition(";")[0]
        elif decision is EMPTY_LIST:
            yield path, "Emptied", "cites what only a vendor's tools find"
        elif may_be_remote(decision):
            yield path, "Passed", "needs the feature `media`, and `remote_media` unless it is inline"
        elif isinstance(decision, Using):
            also = f" and `{decision.shape.feature}`" if isinstance(decision.shape, Using) else ""
            also += f" if longer than {decision.beyond:,}" if decision.beyond else ""
            yield path, "Passed", f"needs the feature `{decision.feature}`{also}"
        else:
            yield path, "Passed", passed


def table(shapes, passed):
    """Fields that have one decision for one reason on the same routes share a row."""
    routes = {}
    for route, shape in shapes:
        for decision in decisions(shape, passed):
            routes.setdefault(decision, {})[route] = None
    rows = {}
    for (path, verb, reason), names in routes.items():
        rows.setdefault((verb, reason, "all" if len(names) == len(DIALECTS) else ", ".join(names)), []).append(path)
    lines = ["| Decision | Because it | Routes | Fields |", "|---|---|---|---|"]
    lines += [
        f"| {' | '.join(key)} | {', '.join(f'`{path}`' for path in paths)} |" for key, paths in sorted(rows.items())
    ]
    return "\n".join(lines)


def page():
    requests = [(name, dialect.request_shape) for name, dialect in DIALECTS.items()]
    replies = [(name, dialect.reply_shape) for name, dialect in DIALECTS.items()]
    replies += [(name, dialect.event_shape) for name, dialect in DIALECTS.items() if dialect.limit_field]
    sections = table(requests, OWN_REPLY), table(replies, "is the tenant's own reply")
    return f"{HEAD}\n## Requests\n\n{sections[0]}\n\n## Replies and events\n\n{sections[1]}\n"


if __name__ == "__main__":
    print(page(), end="")
