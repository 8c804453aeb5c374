"""A first policy for an engine that is already running."""

import json
import os
import re
from pathlib import Path

from partywall.errors import UserError
from partywall.gateway.backend.adapters import ADAPTERS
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
_USUAL_PERCENT, _MOST_PERCENT = 10, 60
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
    speculative_decoding: off_for_sensitive
  metering:
    per_tenant_query_quota: enforced  # 100,000 requests a day
    leakage_budget_bits: defined  # 10,000 bits a day; or give a number
backends:
  - name: main
{backend}
tenants:
{tenants}
store: partywall.db
"""
_TENANT = """\
  - name: {name}
    sensitive: {sensitive}  # true gives it a {place} of its own and padded replies
    keys: [{{sha256: "{digest}"}}]"""


async def _describe(address: Address, named: str | None) -> dict[str, object]:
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
    speculation = None if facts.speculation == "none" else facts.speculation
    optional = {"slots": facts.slots, "speculation": speculation, "api_key": key and {"env": ENGINE_KEY_VARIABLE}}
    return backend | {name: value for name, value in optional.items() if value}


def engine_command(url: str) -> str:
    return (
        f"PARTYWALL_CONTROL={usual_control(url)} vllm serve MODEL --port {Address.parse(url).port}"
        " --scheduler-cls partywall.vllm.Scheduler --enable-prompt-tokens-details"
    )


def usual_control(url: str) -> str:
    """The port after the engine's."""
    address = Address.parse(url)
    return f"[{address.host}]:{address.port + 1}" if ":" in address.host else f"{address.host}:{address.port + 1}"


async def write_starter(
    url: str,
    path: Path,
    tenants: list[str],
    sensitive: list[str],
    secret_prefix: bool,
    shares: bool,
    named: str | None = None,
) -> tuple[str, dict[str, str]]:
    """Returns the engine, and each tenant's key, which is stored nowhere."""
    tenants = list(dict.fromkeys([*sensitive, *tenants]))
    address = Address.parse(url)
    if not all(re.fullmatch(NAME_PATTERN, name) for name in tenants):
        raise UserError("a tenant's name may hold only letters, digits and . _ @ -")
    if named and named not in ADAPTERS:
        raise UserError(f"--engine takes one of {', '.join(ADAPTERS)}")
    try:
        backend = await _describe(address, named)
    except NetworkError as error:
        raise UserError(f"{address}: {error}") from None
    engine = str(backend["engine"])
    if secret_prefix and not ABILITIES[engine].partition:
        backend["secret_prefix"] = True
    elif len(tenants) > 1 and not ABILITIES[engine].partition:
        raise UserError(
            f"{engine} cannot partition its cache: name one --tenant, or opt in with --secret-prefix. If the server "
            "honours `cache_salt`, as Dynamo does, pass --engine vllm; the gateway's canaries will check that"
        )
    if shares and engine != "vllm":
        raise UserError(f"shares run inside vLLM, and this is {engine}")
    isolation = "sensitive_tenants: isolated_batches"
    if engine == "vllm" and not sensitive:
        isolation = "sensitive_tenants: shares  # before a tenant is made sensitive, the backend needs `control`"
    if shares:
        backend["control"] = usual_control(url)
        percent = min(_USUAL_PERCENT, _MOST_PERCENT / max(1, len(sensitive)))
        isolation = (
            f"sensitive_tenants: shares\n    share: {percent:.2g}%  # each sensitive tenant's; the rest is the pool"
        )
    keys = {name: new_key() for name in tenants}
    text = _TEMPLATE.format(
        isolation=isolation,
        backend="\n".join(f"    {name}: {json.dumps(value)}" for name, value in backend.items()),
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
    return engine, keys
