"""The whole vLLM over the stand-in device, with the real gateway in front, seen only through HTTP."""

import contextlib
import http.client
import json
import time
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.whole_vllm.tap import tapped
from tools.servers import free_port, gateway
from tools.standin.device import Options
from tools.standin.launch import MODEL, standin

POOL_TENANT, SENSITIVE, SPECULATING = "blog", "clinic", "lab"
TENANTS = [POOL_TENANT, SENSITIVE]
ROUTES = ["completions", "chat/completions", "responses", "messages"]
PROMPT = "Name some birds."
POLICY = """
serving_isolation_policy:
  scheduling: {{sensitive_tenants: shares, share: 25%}}
  metering: {{leakage_budget_bits: 100000000, stall_allowance_bits: 100000000}}
backends:
  - name: main
    url: "http://127.0.0.1:{port}"
    engine: vllm
    control: "{control}"
    speculation: {speculation}
    canary_kb: 1
    ticks:
      hold: 200ms
      allowance: 100ms
      chunk_spacing: 10ms
      allowance_per_kb: 1ms
      grammar_allowance: 300ms
      step: {{base_ms: 1.1, floor_ms: 5.8, token_ms: 0.0175, sequence_ms: 0.02, context_ms: 0.0000415,
              attention_ms: 0.0000008, chunk_floor_ms: 15}}
      kv_tokens: 450000
      context_tokens: 131072
      sequences: 1024
      step_tokens: 8192
tenants:
  - {{name: blog, keys: [{{env: KEY_blog}}]}}
  - {{name: clinic, sensitive: true, keys: [{{env: KEY_clinic}}]}}
  - {{name: lab, sensitive: true, timing: {{speculative_decoding: allowed}}, keys: [{{env: KEY_lab}}]}}
store: "{store}"
"""


def key_of(tenant):
    return f"a-test-key-that-is-long-enough-for-{tenant}"


def eventually(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it never happened that {what}"
        time.sleep(0.05)


def metric(port, name, **labels):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples, f"there is no metric {name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def request_for(route, tokens):
    messages = [{"role": "user", "content": PROMPT}]
    return {
        "completions": {"prompt": PROMPT, "max_tokens": tokens},
        "chat/completions": {"messages": messages, "max_tokens": tokens},
        "responses": {"input": PROMPT, "max_output_tokens": tokens},
        "messages": {"messages": messages, "max_tokens": tokens},
    }[route]


@dataclass
class Reply:
    route: str
    status: int
    headers: dict
    body: str

    @property
    def parts(self):
        """Its events, or its one object."""
        if "event-stream" not in self.headers["content-type"]:
            return [json.loads(self.body)]
        data = [line.removeprefix("data:").strip() for line in self.body.splitlines() if line.startswith("data:")]
        return [json.loads(each) for each in data if each != "[DONE]"]

    @property
    def text(self):
        assert self.status == 200 and not any(part.get("error") for part in self.parts), self.body
        return "".join(text or "" for part in self.parts for text in self._texts_in(part))

    @property
    def finish_reasons(self):
        choices = [choice for part in self.parts for choice in part["choices"]]
        return [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]

    def _texts_in(self, part):
        if self.route == "completions":
            return [choice["text"] for choice in part["choices"]]
        if self.route == "chat/completions":
            return [(choice.get("message") or choice["delta"]).get("content") for choice in part["choices"]]
        if self.route == "messages":
            blocks = part["content"] if part["type"] == "message" else [part.get("delta", {})]
            return [block.get("text") for block in blocks]
        if part.get("object") == "response":
            return [block["text"] for item in part["output"] for block in item["content"]]
        return [part["delta"]] if part["type"] == "response.output_text.delta" else []


class Stack:
    """A `tenant` of `None` goes straight to the engine."""

    def __init__(self, engine, tap, gateway, admin_port):
        self.engine, self.tap, self.gateway, self.admin_port = engine, tap, gateway, admin_port

    @contextlib.contextmanager
    def sending(self, tenant, route="completions", tokens=16, **fields):
        """Hangs up at its end."""
        server = self.gateway if tenant else self.engine
        body = {"model": MODEL, "temperature": 0, **request_for(route, tokens), **fields}
        headers = {"content-type": "application/json", "authorization": f"Bearer {key_of(tenant)}"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request("POST", f"/v1/{route}", json.dumps(body), headers)
            yield connection

    def ask(self, tenant, route="completions", tokens=16, **fields):
        with self.sending(tenant, route, tokens, **fields) as connection:
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            return Reply(route, response.status, headers, response.read().decode())

    @contextlib.contextmanager
    def device(self, **changes):
        self.engine.device(**changes)
        try:
            yield
        finally:
            self.engine.device(**{name: getattr(Options(), name) for name in changes})

    def in_the_engine(self):
        return sum(metric(self.engine.port, f"vllm:num_requests_{state}") for state in ("running", "waiting"))

    def wait_until_idle(self):
        eventually(lambda: self.in_the_engine() == 0, "the engine had no requests")

    def is_in_force(self, tenant):
        return metric(self.admin_port, "partywall_share_in_force", share=tenant) == 1

    def seconds_used(self, tenant):
        share = "(pool)" if tenant == POOL_TENANT else tenant
        return metric(self.admin_port, "partywall_share_used_seconds_total", share=share)


@contextlib.contextmanager
def started(folder, flags, speculation):
    control, admin_port = f"127.0.0.1:{free_port()}", free_port()
    with standin(*flags, control=control) as engine, tapped(engine.port) as tap:
        policy = folder / "policy.yaml"
        policy.write_text(POLICY.format(port=tap.port, control=control, speculation=speculation, store=folder / "db"))
        keys = {f"KEY_{tenant}": key_of(tenant) for tenant in (*TENANTS, SPECULATING)}
        with gateway(policy, "--admin-port", admin_port, env=engine.env | keys, patience=240) as front:
            stack = Stack(engine, tap, front, admin_port)
            try:
                eventually(lambda: stack.is_in_force(SENSITIVE) and stack.is_in_force(SPECULATING), "shares held")
                yield stack
            finally:
                (folder / "engine.log").write_text(engine.output())
                (folder / "gateway.log").write_text(front.output())
                print(f"The engine's and the gateway's logs are in {folder}")
