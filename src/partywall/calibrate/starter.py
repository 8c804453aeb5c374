"""A first policy for engines that are already running."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from partywall.errors import UserError
from partywall.gateway.engine.adapters import ADAPTERS
from partywall.gateway.engine.adapters.adapter import SPECULATION
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.response import NetworkError
from partywall.policy.engines import ABILITIES
from partywall.policy.keys import digest_of, new_key
from partywall.policy.schema import Backend
from partywall.policy.values import NAME_PATTERN
from partywall.wire.dialect import objects
from partywall.wire.engine_names import SIMULATED, engine_of
from partywall.wire.shape import object_or_empty

ENGINE_KEY_VARIABLE = "PARTYWALL_ENGINE_KEY"
_USUAL_PERCENT, _MOST_PERCENT, _USUAL_TOKEN_MS = 10, 60, 7
_SHARED_DRAFTS = (
    "The engine does not show that each request's drafts are its own, and shared drafts give away other tenants' text. "
    "If it does not speculate, pass --speculation none. If docs/engines.md lists its drafter as private, pass "
    "--speculation private"
)
_NO_PLUGIN = (
    "WARNING: tenants that have no share can tell which schemas and tools each other use, since no request can salt "
    "vLLM's grammar cache. To close that, install Partywall in vLLM's environment, restart vLLM, and give the backend "
    "`plugin: true`."
)
_TEMPLATE = """\
# `partywall check` says what this policy leaves open; `partywall calibrate` measures its times.
serving_isolation_policy:
  caching:
    kv_cache_scope: per_tenant
    cross_tenant_prefix_sharing: false_for_sensitive
  scheduling:
    {isolation}
    ordering_leak_mitigation: bursts
  timing:
    pad_to_quantum: sensitive_requests
    speculative_decoding: {drafts}
  metering:
    per_tenant_query_quota: enforced  # 100,000 requests a day
    leakage_budget_bits: defined  # 10,000 bits a day; or give a number
backends:
{backends}
tenants:
{tenants}
store: partywall.db
"""
_TENANT = """\
  - name: {name}
    sensitive: {sensitive}  # true gives it a {place} of its own and padded replies
    keys: [{{sha256: "{digest}"}}]"""


async def _describe(address: Address, named: str | None, speculation: str | None) -> dict[str, object]:
    key = os.environ.get(ENGINE_KEY_VARIABLE, "").strip()
    client, headers = Client(address), {"authorization": f"Bearer {key}"} if key else {}

    async def get(path: str) -> bytes | None:
        response = await client.request("GET", path, headers, silence=10)
        body = await response.body()
        if path == "/v1/models" and response.status in (401, 403):
            raise NetworkError(f"it needs a valid key in {ENGINE_KEY_VARIABLE}")
        return body if response.status == 200 else None

    if not (models := objects(object_or_empty(await get("/v1/models") or b"").get("data"))):
        raise NetworkError("it lists no models")
    if (found := engine_of(models[0], {})) == "partywall":
        raise NetworkError("it is a Partywall gateway, not an engine")
    engine = named or ("vllm" if found == SIMULATED else found if found in ADAPTERS else "openai")
    backend: dict[str, object] = {"url": str(address), "engine": engine}
    facts = await ADAPTERS[engine](Backend.model_validate({"name": "main", **backend})).inspect(get)
    speculation = speculation or ("shared_pool" if facts.may_share_drafts else facts.speculation)
    optional = {
        "slots": facts.slots,
        "speculation": speculation != "none" and speculation,
        "plugin": facts.has_plugin,
        "api_key": key and {"env": ENGINE_KEY_VARIABLE},
    }
    return backend | {name: value for name, value in optional.items() if value}


class Starter(NamedTuple):
    engine: str
    keys: dict[str, str]
    """These are the new API keys, by tenant. They are stored nowhere."""
    advice: list[str]


def _engine_command(url: str, control: str) -> str:
    return (
        f"PARTYWALL_CONTROL={control} vllm serve MODEL --port {Address.parse(url).port}"
        " --scheduler-cls partywall.vllm.Scheduler --enable-prompt-tokens-details"
    )


def _usual_control(urls: list[str]) -> str:
    """Returns the last engine's control address: one port above the highest that any engine has on its host."""
    addresses = [Address.parse(url) for url in urls]
    host = addresses[-1].host
    port = 1 + max(address.port for address in addresses if address.host == host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _percent_each(sensitive: int) -> float:
    return min(_USUAL_PERCENT, _MOST_PERCENT / max(1, sensitive))


def _advice_on_shares(urls: list[str], sensitive: int, shares: bool) -> list[str]:
    advice = []
    if not shares:
        advice += ["This policy gives sensitive tenants windows, which cost most of the throughput."] * bool(sensitive)
        advice.append("Shares protect sensitive tenants on vLLM at the least cost; `init --shares` sets them up.")
    elif len(urls) > 1 and sensitive:
        advice.append(
            f"{urls[-1]} is a private replica: it holds only the {sensitive} shares, and a token of each takes about "
            f"{max(2, sensitive)} times as long as on stock vLLM. The other engines stay as they are."
        )
    else:
        percent = _percent_each(sensitive)
        advice.append(
            f"WARNING: a share of {percent:.2g}% is slow. While ordinary tenants are busy, its tokens take about "
            f"{100 / percent:.0f} times as long as stock vLLM's: {_USUAL_TOKEN_MS * 100 / percent:.0f} ms each on an "
            "H100 with an 8B model. Batch-invariant kernels would bring that close to an ordinary tenant's speed "
            "(see docs/shares.md). If you have several engines, give `init` all their URLs: the last then becomes a "
            "private replica, which is the better layout."
        )
    return [
        *advice,
        "For shares, install Partywall in vLLM's environment, set one PARTYWALL_SECRET of 16 characters or more for "
        "the engine and the gateway, and start the engine with:",
        f"  {_engine_command(urls[-1], _usual_control(urls))}",
    ]


async def _backend_at(
    url: str, tenants: int, secret_prefix: bool, named: str | None, speculation: str | None
) -> dict[str, object]:
    address = Address.parse(url)
    try:
        backend = await _describe(address, named, speculation)
    except NetworkError as error:
        raise UserError(f"{address}: {error}") from None
    engine = str(backend["engine"])
    if secret_prefix and not ABILITIES[engine].partition:
        backend["secret_prefix"] = True
    elif tenants > 1 and not ABILITIES[engine].partition:
        raise UserError(
            f"{engine} cannot partition its cache: name one --tenant, or opt in with --secret-prefix. If the server "
            "honours `cache_salt`, as Dynamo does, pass --engine vllm; the gateway's canaries will check that"
        )
    return backend


async def write_starter(
    urls: list[str],
    path: Path,
    tenants: list[str],
    sensitive: list[str],
    secret_prefix: bool,
    shares: bool,
    named: str | None = None,
    speculation: str | None = None,
) -> Starter:
    """Write a first policy. Of several engines, the last is kept for the sensitive tenants."""
    tenants, sensitive = list(dict.fromkeys([*sensitive, *tenants])), list(dict.fromkeys(sensitive))
    if not all(re.fullmatch(NAME_PATTERN, name) for name in tenants):
        raise UserError("a tenant's name may hold only letters, digits and . _ @ -")
    if named and named not in ADAPTERS:
        raise UserError(f"--engine takes one of {', '.join(ADAPTERS)}")
    if speculation not in (None, *SPECULATION):
        raise UserError(f"--speculation takes one of {', '.join(SPECULATION)}")
    if len({str(Address.parse(url)) for url in urls}) < len(urls):
        raise UserError("one engine's URL is given twice")
    backends = [await _backend_at(url, len(tenants), secret_prefix, named, speculation) for url in urls]
    names = ["main", *(f"replica-{number}" for number in range(2, 1 + len(urls)))]
    engine, is_private = str(backends[-1]["engine"]), len(urls) > 1 and bool(sensitive)
    if is_private and len(sensitive) == len(tenants):
        raise UserError("only the last engine would serve the sensitive tenants; name a --tenant for the others")
    if is_private:
        names[-1], backends[-1]["tenants"] = "private", sensitive
    if shares and engine != "vllm":
        raise UserError(f"shares run inside vLLM, and this is {engine}")
    isolation = "sensitive_tenants: isolated_batches"
    if engine == "vllm" and not sensitive:
        isolation = "sensitive_tenants: shares  # before a tenant is made sensitive, the backend needs `control`"
    if shares:
        backends[-1]["control"], isolation = _usual_control(urls), "sensitive_tenants: shares"
    if shares and backends[-1].get("speculation") == "shared_pool" and not speculation:
        backends[-1]["speculation"] = "private"  # The scheduler does not start with a drafter that shares.
    if sensitive and backends[-1].get("speculation") == "shared_pool":
        raise UserError(f"no sensitive tenant can use {urls[-1]}. {_SHARED_DRAFTS}")
    if shares and not is_private:
        isolation += (
            f"\n    share: {_percent_each(len(sensitive)):.2g}%  # each sensitive tenant's; the rest is the pool"
        )
    keys = {name: new_key() for name in tenants}
    text = _TEMPLATE.format(
        isolation=isolation,
        # Without a share, a sensitive tenant cannot be spared the drafts.
        drafts="padded" if sensitive and backends[-1].get("speculation") and not shares else "off_for_sensitive",
        backends="\n".join(
            "\n".join([f"  - name: {name}", *(f"    {key}: {json.dumps(value)}" for key, value in backend.items())])
            for name, backend in zip(names, backends, strict=True)
        ),
        tenants="\n".join(
            _TENANT.format(
                name=json.dumps(name),
                sensitive=json.dumps(name in sensitive),
                place="window" if "isolated_batches" in isolation else "share",
                digest=digest_of(key),
            )
            for name, key in keys.items()
        ),
    )
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}") from None
    advice = _advice_on_shares(urls, len(sensitive), shares) if engine == "vllm" else []
    if any(each.get("speculation") == "shared_pool" for each in backends):
        advice.append(f"WARNING: the policy has `speculation: shared_pool`. {_SHARED_DRAFTS}.")
    if any(each["engine"] == "vllm" and not (each.get("plugin") or each.get("control")) for each in backends):
        advice.append(_NO_PLUGIN)
    return Starter(engine, keys, advice)
