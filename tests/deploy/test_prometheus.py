"""A real Prometheus scrapes a gateway with shares, and runs the dashboard's queries and the alerts."""

import contextlib
import json
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support.shares import SECRET, TICKS, shares_policy
from tests.support.world import chat
from tools.fetch import PROMETHEUS
from tools.servers import free_port, gateway, running

DEPLOY = Path(__file__).parents[2] / "deploy"
QUOTA = 50


@contextlib.contextmanager
def watched(folder):
    env, engine, admin, port = {"PARTYWALL_SECRET": SECRET.decode()}, free_port(), free_port(), free_port()
    main = {"url": f"http://127.0.0.1:{engine}", "control": f"127.0.0.1:{engine}"}
    metering = {"per_tenant_query_quota": {"requests": QUOTA}}
    document = shares_policy(main=main, ticks=TICKS | {"hold": "300ms"}, metering=metering)
    (folder / "policy.yaml").write_text(json.dumps(document))
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "partywall", "static_configs": [{"targets": [f"127.0.0.1:{admin}"]}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    command = [PROMETHEUS, "--config.file", folder / "prometheus.yaml", "--storage.tsdb.path", folder / "data"]
    with (
        running([sys.executable, "-m", "partywall.sim", "--shares", "--port", engine], engine, "/health", env=env),
        running([*command, "--web.listen-address", f"127.0.0.1:{port}"], port, "/-/ready") as prometheus,
        gateway(folder / "policy.yaml", "--admin-port", admin, env=env, patience=200) as front,
    ):
        yield front, prometheus


def ask(front, who):
    headers = {"authorization": f"Bearer {who}-key"}
    request = urllib.request.Request(f"{front.url}/v1/chat/completions", json.dumps(chat()).encode(), headers)
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code


def values(prometheus, query):
    query = query.replace("$__rate_interval", "5m").replace("$tenant", ".*")
    with urllib.request.urlopen(f"{prometheus.url}/api/v1/query?{urllib.parse.urlencode({'query': query})}") as page:
        return [each["value"][1] for each in json.load(page)["data"]["result"] if each["value"][1] != "NaN"]


def test_every_panel_has_data_and_an_alert_fires_before_a_tenant_is_refused(tmp_path):
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    alert = 'ALERTS{alertname="PartywallQuotaLow", alertstate="firing", tenant="prober"}'
    with watched(tmp_path) as (front, prometheus):
        while not values(prometheus, "partywall_ready"):
            time.sleep(0.2)
        assert not values(prometheus, alert) and not values(prometheus, "partywall_no_such_metric")
        assert [ask(front, "prober") for _ in range(QUOTA - 5)] == [200] * (QUOTA - 5)
        for _ in range(40):
            ask(front, "victim")
            if not (empty := [query for query in (*queries, alert) if not values(prometheus, query)]):
                break
        assert empty == [] and ask(front, "prober") == 200
