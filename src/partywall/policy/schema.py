"""The policy file."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from partywall.errors import UserError
from partywall.policy.rules import Rules
from partywall.policy.values import Amount, Count, Duration, DurationOrZero, Name, Section
from partywall.textfile import read_text
from partywall.wire.media import MOST_MEGAPIXELS

MOST_REPLICAS = 64
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")]
Milliseconds = Annotated[float, Field(ge=0, le=1e6)]


class Secret(Section):
    env: str | None = None
    """The environment variable that holds the value."""
    file: str | None = None
    """The file that holds the value. A reload reads it again."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [name for name in ("env", "file", "sha256") if name in type(self).model_fields]
        if sum(getattr(self, name) is not None for name in sources) != 1:
            raise ValueError(f"needs exactly one of {', '.join(sources)}")
        return self

    def read(self, folder: Path) -> str:
        """The value is empty if it cannot be read."""
        try:
            return (read_text(folder / self.file, 1 << 16) if self.file else os.environ.get(self.env or "", "")).strip()
        except (UserError, ValueError):
            return ""


class StepTimes(Section):
    """A forward pass takes base + max(floor, token x new tokens) + the other three, each times its count."""

    base_ms: Milliseconds
    floor_ms: Milliseconds = 0.0
    token_ms: Annotated[Milliseconds, Field(gt=0)]
    sequence_ms: Milliseconds = 0.0
    context_ms: Milliseconds = 0.0
    """For each token whose keys and values are read."""
    attention_ms: Milliseconds = 0.0
    """For each pair of a new token and an earlier one."""
    curve: tuple[tuple[Annotated[int, Field(ge=0)], Milliseconds], ...] = ()
    """Points of [new tokens, ms], in place of the `max`, where the cost bends. After the last, `token_ms` goes on."""
    chunk_ms: Milliseconds = 0.0
    """More, for a pass that has a chunk of a prompt."""
    chunk_floor_ms: Milliseconds = 0.0
    """The least that such a pass takes."""
    image_ms: Milliseconds = 0.0
    """More, for a pass that encodes an image of `image_megapixels`."""

    @model_validator(mode="after")
    def _rises(self) -> Self:
        starts = not self.curve or self.curve[0][0] == 0
        if not (starts and all(a[0] < b[0] and a[1] <= b[1] for a, b in pairwise(self.curve))):
            raise ValueError("its curve must start at 0 tokens, and never fall")
        return self


# The allowance covers the densest prompt, which the API server reads this many times more slowly than prose.
DENSE_OVER_PROSE = 4
CHUNKS_WAITED_FOR, _MOST_STREAMS = 1.5, 200


class Ticks(Section):
    """What `partywall calibrate --write` measures, on an engine with shares."""

    tick: Duration | None = None
    """A fixed time between steps. Unset: a step is as long as the pool's work in it."""
    hold: Duration
    """From the end of a token's step to its release. With a `tick`, from its start. The lead is added to it."""
    relay: Duration | None = None
    """The part of the hold that is for the way from the scheduler to the gateway. Unset: half."""
    spacing: DurationOrZero = 0.0
    """The least time between two requests of one share, so that a burst does not hold up the API server."""
    chunk_spacing: DurationOrZero = 0.0
    """The API server's time for each chunk of a stream. Where streams are many, their chunks hold several tokens."""
    allowance: DurationOrZero
    """For a request to reach the scheduler, before its size is counted."""
    allowance_per_kb: DurationOrZero = 0.0
    grammar_allowance: DurationOrZero = 0.0
    """More, for a request with tools or structured output."""
    image_megapixels: Annotated[float, Field(ge=0, le=MOST_MEGAPIXELS)] = 0.0
    """The largest image that is served. 0: none is."""
    image_allowance: DurationOrZero = 0.0
    """More, for each image, which the API server decodes and scales."""
    step: StepTimes
    probe_digest: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    """Of the numerics probe's reply. It is set only if the engine has passed the check for batch invariance."""
    kv_tokens: Count | None = None
    """What the engine's KV blocks hold. With `context_tokens`, it sizes a share's longest pass."""
    kv_overhead_tokens: Annotated[int, Field(ge=0)] = 0
    """What a long request needs beside its own length, for a window or a state, in tokens of that size."""
    context_tokens: Count | None = None
    sequences: Count = 256
    step_tokens: Count = 2048
    margin: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    """How many times its average time a step is priced at."""

    @property
    def holds(self) -> tuple[float, float]:
        """Returns the hold's two parts in seconds: the time for a step to finish late, and to reach the gateway."""
        whole = max(self.hold - (self.tick or 0), self.hold / 3)
        relay = min(self.relay or whole / 2, 0.9 * whole)
        return whole - relay, relay

    def spacing_for(self, size: int) -> float:
        return self.spacing and self.spacing + self.allowance_per_kb * size / 1024 / DENSE_OVER_PROSE

    def allowance_for(self, size: int, has_grammar: bool = False, streams: int = 0) -> float:
        """Returns the seconds from sending to the stamp's time. In the API server it waits for chunks of `streams`."""
        own = self.allowance + self.allowance_per_kb * size / 1024 + self.grammar_allowance * has_grammar
        return own + CHUNKS_WAITED_FOR * self.chunk_spacing * min(streams, _MOST_STREAMS)


class Backend(Section):
    name: Name
    url: str
    engine: Literal["vllm", "sglang", "llama.cpp", "ollama", "openai"]
    tenants: list[Name] | None = None
    """Only these use it, and they use no backend that does not name them. One name makes it dedicated."""
    discover: Literal["dns"] | None = None
    """Each address that the URL's host has is a replica. `control` then gives only the port."""
    control: Annotated[str, Field(pattern=r"^(\[[0-9a-fA-F:]+\]|[A-Za-z0-9._-]+):[0-9]{1,5}$")] | None = None
    """For shares: the HOST:PORT that the engine has in PARTYWALL_CONTROL. Each further rank has the next port."""
    ticks: Ticks | None = None
    models: list[str] | dict[str, str] | None = None
    """The models to offer, or a map from the name that clients use to the engine's. Unset: those it lists."""
    speculation: Literal["none", "private", "shared_pool"] = "none"
    plugin: bool = False
    """vLLM has Partywall's plug-in, which salts its grammar cache and seeds every route. It is served only if so."""
    slots: Count | None = None
    """How many requests the engine runs at once. llama.cpp is asked."""
    replicas: Annotated[Count, Field(le=MOST_REPLICAS)] = 1
    """How many engines the URL can lead to. The canaries then find even one that leaks among them."""
    router_follows: Literal["load", "salts", "prompts"] | None = None
    """What keeps a prompt on one of those engines. Unset: a router that does so is not served."""
    first_tier_tokens: Annotated[int, Field(ge=0, le=10**9)] | None = None
    """If a second cache tier follows, what the first one holds. Unset: the engine is asked. 0: no tier is checked."""
    ranks: Annotated[Count, Field(le=1024)] | None = None
    """Data-parallel ranks, on one of which each partition is kept. Unset: the engine is asked. 1: it chooses."""
    canary_kb: Amount = 96.0
    """The longest prompt that canaries send before a route opens."""
    prefix_cache: bool = True
    """False if reuse is turned off in the engine."""
    secret_prefix: bool = False
    """Partition an engine that cannot, by starting each prompt with a secret. This changes the prompt."""
    api_key: Secret | None = None
    ca_file: str | None = None
    timeout: Duration = 300.0
    """How long the engine may stay silent."""
    check_every: Duration = 600.0
    pass_lasts: Duration | None = None
    """For how long a route stays open while its checks prove nothing. Unset: three times `check_every`."""


class Key(Secret):
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    user: Name | None = None
    """For `per_user`. A key without one is a user of its own."""


class Tenant(Rules):
    name: Name
    sensitive: bool = False
    share_group: Name | None = None
    keys: list[Key] = []
    backends: Annotated[list[Name], Field(min_length=1)] | None = None
    """The only backends that it uses."""
    models: Annotated[list[str], Field(min_length=1)] | None = None
    """The only models that it may list and call. The first is for a request that names none."""


class Jwt(Section):
    jwks: str | None = None
    """An https URL or a file, of a key set or a discovery document. By default, OIDC discovery from `issuer`."""
    issuer: str
    audience: str
    tenant_claim: str = "tenant"
    """A claim's name, or a dotted path into nested claims. So is `user_claim`."""
    user_claim: str = "sub"
    groups: dict[str, str] = {}
    """The tenant for each group. If it is set, only these groups count in a claim that is a list."""
    ca_file: str | None = None

    @property
    def source(self) -> str:
        """Where the search for the keys starts."""
        return f"{self.issuer.rstrip('/')}/.well-known/openid-configuration" if self.jwks is None else self.jwks


class TrustedHeader(Section):
    proof: Secret
    """A secret of 32 characters or more, which the gateway in front sends as `x-partywall-proof`."""
    tenant: HeaderName = "x-partywall-tenant"
    user: HeaderName = "x-partywall-user"


class Identity(Section):
    jwt: Jwt | None = None
    trusted_header: TrustedHeader | None = None


class Tls(Section):
    certificate: str
    key: str


class Cors(Section):
    origins: list[Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[A-Za-z0-9.:\[\]-]+)$")]]
    """The web pages that may call the gateway, such as https://chat.example.com. `*` is any."""


class Policy(Section):
    """A Partywall policy."""

    format: Literal[1] = 1
    serving_isolation_policy: Rules = Rules()
    backends: Annotated[list[Backend], Field(min_length=1)]
    tenants: Annotated[list[Tenant], Field(min_length=1)]
    identity: Identity = Identity()
    tls: Tls | None = None
    cors: Cors | None = None
    store: str | Secret = "partywall.db"
    """A SQLite file, or a redis:// or rediss:// URL."""


def policy_schema() -> dict[str, Any]:
    schema = Policy.model_json_schema()
    for definition in schema["$defs"].values():
        for field in definition["properties"].values():
            # Defaults are held in seconds, which is not how a policy writes them.
            if isinstance(default := field.get("default"), dict) or (isinstance(default, float) and "pattern" in field):
                del field["default"]
    schema["properties"]["serving_isolation_policy"].pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
