import hmac
import re
from collections.abc import Callable
from functools import partial

from partywall.controls.core.plugin import PLUGIN_METRIC, SALTS_METRIC, SEED_ARGUMENT
from partywall.controls.partition.core.salts import single_use_salt
from partywall.gateway.engine.adapters.adapter import Facts, Get, SaltingAdapter, Speculation
from partywall.wire.dialect import Dialect
from partywall.wire.shape import Json, encode

_CPU_BUILD = re.compile(rb'vllm:cache_config_info{[^}]*\bblock_size="128"[^}]*\bkv_cache_memory_bytes="\d')
# Only a KV connector is ever asked for a prefix.
_SECOND_TIER = re.compile(rb'^vllm:external_prefix_cache_queries_total\S* [1-9]|\bkv_offloading_size="\d', re.MULTILINE)
_FIRST_TIER = re.compile(rb'vllm:cache_config_info{[^}]*\bkv_cache_size_tokens="(\d+)"')
_MEDIA = ("image_url", "audio_url", "video_url", "input_audio", "file")
_CRASHES = "vLLM's CPU build dies when it reads a seeded prompt in chunks; install Partywall in its environment"


class Vllm(SaltingAdapter):
    resumes = {"completions": {}, "chat": {"continue_final_message": True, "add_generation_prompt": False}}
    seeded_routes = ("chat", "completions", "responses")
    salts_media = ("chat",)
    advice_on_seeds = "install Partywall in vLLM's environment"

    async def inspect(self, get: Get) -> Facts:
        metrics = await get("/metrics") or b""
        # With --disable-log-stats these series are missing, so the speculation is unknown.
        speculation: Speculation | None = "none" if b"vllm:num_requests_running" in metrics else None
        if b"vllm:spec_decode_" in metrics:
            speculation = "private"  # It may be `suffix`, whose drafts are shared, but the metrics do not say.
        ranks = {int(rank) for rank in re.findall(rb'vllm:num_requests_running{[^}]*\bengine="(\d+)"', metrics)}
        takes_seeds = PLUGIN_METRIC.encode() in metrics
        return Facts(
            speculation=speculation,
            may_share_drafts=speculation != "none",
            has_plugin=SALTS_METRIC.encode() in metrics,
            has_second_tier=bool(_SECOND_TIER.search(metrics)),
            first_tier_tokens=max(map(int, _FIRST_TIER.findall(metrics)), default=None),
            # Behind an outside balancer a server has only some of the ranks, and takes no others.
            ranks=len(ranks) if ranks == set(range(len(ranks))) else None,
            unseeded_routes=() if takes_seeds else ("messages",),
            trouble_with_seeds=_CRASHES if not takes_seeds and _CPU_BUILD.search(metrics) else None,
        )

    def seed(self, request: Json, dialect: Dialect, seed: int) -> None:
        super().seed(request, dialect, seed)
        if dialect.name == "messages":
            request["vllm_xargs"] = request.get("vllm_xargs", {}) | {SEED_ARGUMENT: seed}

    def prompt_salting(self, dialect: Dialect, salt: str | None, has_media: bool) -> Callable[[Json], None] | None:
        is_needed = has_media and dialect.name in self.salts_media
        return partial(name_media, salt=salt or single_use_salt()) if is_needed else None


def name_media(request: Json, salt: str) -> None:
    """vLLM keys its media caches by content and not by salt, unless a part has a `uuid`, which is then the key."""

    def named(part: object) -> object:
        if not (isinstance(part, dict) and (media := [part[name] for name in _MEDIA if part.get(name)])):
            return part
        # The content behind a URL can change, so a remote part gets a single-use id.
        is_remote = any(not url.startswith("data:") for each in media if (url := _url_of(each)))
        return part | {
            "uuid": single_use_salt() if is_remote else hmac.new(salt.encode(), encode(part), "sha256").hexdigest()
        }

    request["messages"] = [
        message | {"content": list(map(named, message["content"]))} if type(message.get("content")) is list else message
        for message in request["messages"]
    ]


def _url_of(media: Json | str) -> str | None:
    return media if isinstance(media, str) else media.get("url")
