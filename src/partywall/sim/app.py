"""The simulated engine's HTTP routes."""

import random
from collections import Counter

from partywall.controls.core.plugin import PLUGIN_METRIC, SALTS_METRIC, SEED_ARGUMENT
from partywall.controls.padding.core import filler
from partywall.controls.shares.core.messages import CONTROL_PATH, FIELD, MARKS_HEADER, Mark
from partywall.controls.shares.seal import write_mark
from partywall.net.exchange import EVENT_STREAM, JSON, Exchange
from partywall.sim.engine import Engine, Job, SimSettings
from partywall.sim.model import generate, tokenize
from partywall.sim.replies import REPLIES, Counts, render
from partywall.sim.shares import SchedulerSettings, SharedEngine
from partywall.sim.tiers import FIRST_TIER_TOKENS, Tier
from partywall.wire.dialect import Dialect, dig
from partywall.wire.routes import BY_PATH
from partywall.wire.shape import Json, ShapeError, decode_object, encode
from partywall.wire.words import WORDS

MODEL = "simulated"
_PADDED_EVENT_BYTES = 512


class SimApp:
    def __init__(self, settings: SimSettings | None = None, scheduler: SchedulerSettings | None = None) -> None:
        """With `scheduler` the engine has shares, and answers the control connection on the same port."""
        self.settings = settings or SimSettings()
        self.shares = SharedEngine(self.settings, scheduler) if scheduler else None
        self.engine = self.shares or Engine(self.settings)
        self._previous_prompt: list[str] = []
        self._sampler = random.Random(0)
        self._tier = Tier(self.settings.tier, self.settings.sealed) if self.settings.tier else None
        self._requests: Counter[str] = Counter()

    async def __call__(self, exchange: Exchange) -> None:
        dialect = BY_PATH.get(exchange.path)
        if dialect and exchange.method == "POST":
            try:
                await self._complete(exchange, dialect, decode_object(await exchange.body()))
            except (ShapeError, KeyError) as error:
                exchange.outlet.respond(400, JSON, encode(dialect.error(400, "bad_request", str(error))))
        elif exchange.path == CONTROL_PATH and self.shares:
            status, answer = self.shares.answer(await exchange.body())
            exchange.outlet.respond(status, {}, answer)
        elif exchange.path == "/v1/models":
            model = {
                "id": MODEL,
                "object": "model",
                "owned_by": "partywall-sim",
                "max_model_len": self.settings.context,
            }
            exchange.outlet.respond(200, JSON, encode({"object": "list", "data": [model]}))
        elif exchange.path == "/metrics":
            series = f"vllm:num_requests_running {len(self.engine.active)}\n"
            if self.settings.plugin:
                series += f"{PLUGIN_METRIC} 1\n{SALTS_METRIC} 1\n"
            if self.settings.tier == "evicted":
                series += f'vllm:cache_config_info{{kv_cache_size_tokens="{FIRST_TIER_TOKENS}"}} 1\n'
                series += f"vllm:external_prefix_cache_queries_total {self._tier.tokens if self._tier else 0}\n"
            if self.settings.speculation != "none":
                series += "vllm:spec_decode_num_drafts_total 0\n"
            exchange.outlet.respond(200, {"content-type": "text/plain"}, series.encode())
        else:
            exchange.outlet.respond(200 if exchange.path == "/health" else 404, JSON, b"{}")

    def _count(self, key: str) -> tuple[Json, dict[str, str]]:
        """Count the request, and return the fields and the headers that show the counter."""
        if not (place := self.settings.counter):
            return {}, {}
        self._requests[owner := key * self.settings.sealed] += 1
        count, noise = self._requests[owner], f"{self._sampler.getrandbits(64):x}"
        fields: dict[str, Json] = {
            "id": {"id": f"chatcmpl-{count}-{noise}"},
            "hex_id": {"id": f"req_{count + (1 << 40):x}_{noise}"},
            "usage": {"billing": {"served": count}},
        }
        return fields.get(place, {}), {"x-load": f"up=1, served={count}, gpus=8"} if place == "header" else {}

    async def _complete(self, exchange: Exchange, dialect: Dialect, body: Json) -> None:
        outlet, settings = exchange.outlet, self.settings
        prompt = tokenize(render(dialect.name, body))
        if not dialect.runs_model:
            outlet.respond(200, JSON, encode({"input_tokens": len(prompt), "count": len(prompt)}))
            return
        limit = body.get(dialect.limit_field or "", 16 if dialect.limit_field else 1)
        if len(prompt) + limit > settings.context:
            raise ShapeError(f"the request exceeds the context length of {settings.context} tokens")
        output = generate(prompt, limit)
        if settings.crosstalk:
            output, self._previous_prompt = (self._previous_prompt + output)[:limit], prompt
        replies, streamed = REPLIES[dialect.name], bool(body.get("stream"))

        def counts() -> Counts:
            return Counts(len(prompt), job.produced, job.cached if settings.report_cache else None)

        key = exchange.headers.get("authorization", "")
        counted, counted_headers = self._count(key)
        marks: list[str] = []
        unsent: list[Json] = []
        stamp = dig(body, "vllm_xargs", FIELD)

        def framed(events: list[Json], last: bytes = b"") -> bytes:
            data = b"".join(dialect.frame(event | counted, 0) for event in events) + last
            data += "".join(f'data: {{"{FIELD}":{mark}}}\n\n' for mark in marks).encode()
            marks.clear()
            return data + filler(-len(data) % _PADDED_EVENT_BYTES) if settings.padded_events else data

        seed = dig(body, "vllm_xargs", SEED_ARGUMENT) if dialect.name == "messages" else body.get("seed")
        sampler = self._sampler if seed in (None, -1) else random.Random(seed)

        def with_logprobs(reply: Json, start: int = 0) -> Json:
            if "choices" in reply and body.get("logprobs") not in (None, False):
                values = [-error / 2**32 for error in job.errors[start : job.produced]]
                each = {"content": [{"logprob": value} for value in values]}
                reply["choices"][0]["logprobs"] = each if dialect.name == "chat" else {"token_logprobs": values}
            return reply

        def emit(tokens: list[str], mark: Mark | None) -> None:
            if stamp and self.shares and (mark or job.produced == len(tokens)):
                # Without a mark for its first output, the scheduler has not accepted its stamp.
                marks[:] = [write_mark(mark or Mark(0, scheduler=""))]
            if settings.samples and body.get("temperature") != 0:
                # As in vLLM on CPU, a request with a seed of its own still advances the common stream.
                common = [self._sampler.choice(WORDS) for _ in tokens]
                tokens = [f" {word if sampler is self._sampler else sampler.choice(WORDS)}" for word in common]
                output[job.produced - len(tokens) : job.produced] = tokens
            elif (
                settings.batch_text
                and sum(each == key or not settings.sealed for each in self.engine.keys_running()) > 1
            ):
                tokens = output[job.produced - len(tokens) : job.produced] = [token[::-1] for token in tokens]
            if streamed and tokens:
                unsent.extend(replies.opening(counts()) if job.produced == len(tokens) else [])
                unsent.append(with_logprobs(replies.delta("".join(tokens)), job.produced - len(tokens)))
                # The last mark closes all that is left of the reply.
                if not (mark and mark.cutoff is not None):
                    outlet.write(framed(unsent))
                    unsent.clear()

        salt = "" if dialect.name in settings.unsalted_routes else body.get("cache_salt", "")
        grammar = body.get("response_format") or body.get("tools") or body.get("structured_outputs")
        job = Job(key, salt, prompt, output, body.get("priority", 0), encode(grammar) if grammar else b"", stamp, emit)
        job.known = self._tier.reused(key, body, "".join(prompt)) if self._tier else 0
        exchange.on_hang_up = job.done.set
        if streamed:
            outlet.start({**EVENT_STREAM, **counted_headers} | ({MARKS_HEADER: "[]"} if self.shares else {}))
        await self.engine.run(job)
        text = "".join(output[: job.produced])
        if streamed:
            outlet.end(framed([*unsent, *replies.closing(text, counts())], dialect.terminator))
        else:
            headers = {**JSON, MARKS_HEADER: f"[{','.join(marks)}]"} if self.shares else JSON
            outlet.respond(
                200, headers | counted_headers, encode(with_logprobs(replies.reply(text, counts())) | counted)
            )
