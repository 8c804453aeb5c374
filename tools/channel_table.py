"""Print the threat model's table of channels, from the table that `check` uses: `python -m tools.channel_table`."""

from pathlib import Path

from partywall.policy.resolve import resolve
from partywall.policy.schema import Policy
from partywall.report.check.assessment import assess
from partywall.report.check.channels import CHANNELS

ENGINE = {"name": "main", "url": "http://main", "engine": "vllm", "plugin": True}
OWN_ENGINE = ENGINE | {"name": "own", "url": "http://own", "tenants": ["clinic"]}
LAYOUTS = {
    "Partition alone": ({"scheduling": {"sensitive_tenants": "shared"}}, [ENGINE]),
    "Own engine": ({}, [ENGINE, OWN_ENGINE]),
    "Share": ({"scheduling": {"sensitive_tenants": "shares"}}, [ENGINE | {"control": "main:1"}]),
    "Window": ({}, [ENGINE]),
    "Pacing": ({"scheduling": {"sensitive_tenants": "shared"}, "timing": {"pad_to_quantum": "all_requests"}}, [ENGINE]),
}


def states(rules, backends):
    tenants = [{"name": "clinic", "sensitive": True, "keys": []}, {"name": "blog", "keys": []}]
    policy = Policy.model_validate({"serving_isolation_policy": rules, "backends": backends, "tenants": tenants})
    return assess(resolve(policy, Path()))[0].channels


def table():
    columns = [states(*layout) for layout in LAYOUTS.values()]
    rows = [["Channel", "What it shows of a tenant", *LAYOUTS], ["---"] * (2 + len(LAYOUTS))]
    for name, channel in CHANNELS.items():
        rows.append([name, channel.shows, *(column[name][0].replace("open", "**open**") for column in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
