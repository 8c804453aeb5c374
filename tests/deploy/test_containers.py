"""Each container of the chart's example runs as a plain process, with its rendered command, environment and files.

Only what a cluster would supply is replaced. A pod's own loopback address stands for 0.0.0.0 and for its Service's
name, and a folder stands for each mount. The simulated engine stands for vLLM, and has `control` on its one port.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from partywall.policy.loading import load_policy
from tests.deploy.chart import DEPLOY, SECRET, TEAMS, render, templates, values_for
from tests.support.processes import eventually, post
from tests.support.shares import FOLLOWING
from tests.support.world import chat
from tools.fetch import VALKEY_SERVER

PATH = os.pathsep.join([str(Path(sys.executable).parent), str(VALKEY_SERVER.parent), os.defpath])
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY.parents[1] / "Dockerfile").read_text(), re.M)[1])
TICKS = FOLLOWING | {"hold": "30ms", "allowance": "15ms", "allowance_per_kb": "0ms", "kv_tokens": 65536}
# production-stack would start this one.
STOCK = {"name": "vllm", "image": "vllm", "command": ["vllm", "serve", "--host=0.0.0.0", "--port=8000"]}
STOCK |= {"ports": [{"name": "http", "containerPort": 8000}], "readinessProbe": {"tcpSocket": {"port": "http"}}}


class Node:
    """It does the work of the kubelet and of DNS."""

    def __init__(self, folder, stack):
        self.secrets = {"partywall": dict(SECRET), "huggingface": {"HF_TOKEN": "a token"}}
        self._folder, self._stack, self._addresses, self._started = folder, stack, {}, {}

    def take(self, objects):
        """Takes a new release, and updates the files of the pods that run."""
        self._objects, self.pods = objects, templates(objects)
        self.pods["stock"] = {"metadata": {"labels": {"model": "stock", "helm-release-name": "vllm"}}}
        self.pods["stock"]["spec"] = {"containers": [STOCK]}
        for pod in self._started:
            self._fill_volumes(pod)

    def address(self, pod):
        return self._addresses.setdefault(pod, f"127.{1 + os.getpid() % 250}.0.{2 + len(self._addresses)}")

    def resolved(self, text):
        for (kind, name), service in self._objects.items():
            if kind == "Service":
                wanted = service["spec"]["selector"].items()
                (pod,) = (pod for pod, each in self.pods.items() if wanted <= each["metadata"]["labels"].items())
                text = text.replace(f"{name}:8001", f"{name}:8000")
                text = re.sub(rf"(?<![\w-]){name}(?=:\d)", self.address(pod), text)
        return text

    def start(self, *pods):
        for pod in pods:
            self._fill_volumes(pod)
            (container,) = self.pods[pod]["spec"]["containers"]
            for port in container["ports"]:
                socket.create_server((self.address(pod), port["containerPort"])).close()  # Nothing else has it.
            command, environment = self._process(pod, container)
            log = self._stack.enter_context((self._folder / f"{pod}.log").open("w"))
            process = subprocess.Popen(command, env=environment, cwd=self._folder, stdout=log, stderr=log)
            self._started[pod] = self._stack.enter_context(process)
            self._stack.callback(process.kill)

    def wait_until_ready(self):
        eventually(lambda: all(map(self._is_ready, self._started)), 200)

    def run_job(self, pod):
        """Returns the log of its last container."""
        self._fill_volumes(pod)
        for container in (*self.pods[pod]["spec"]["initContainers"], *self.pods[pod]["spec"]["containers"]):
            command, environment = self._process(pod, container)
            done = subprocess.run(command, env=environment, cwd=self._folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def stop(self, pod):
        self._started[pod].terminate()
        return self._started[pod].wait()

    def log(self, pod):
        return (self._folder / f"{pod}.log").read_text()

    def _fill_volumes(self, pod):
        for volume in self.pods[pod]["spec"].get("volumes", ()):
            root = self._folder / pod / volume["name"]
            if "secret" in volume:
                project(root, self.secrets[volume["secret"]["secretName"]])
            elif "configMap" in volume:
                files = self._objects["ConfigMap", volume["configMap"]["name"]]["data"]
                project(root, {name: self._mounted(pod, self.resolved(text)) for name, text in files.items()})

    def _mounted(self, pod, text):
        spec = self.pods[pod]["spec"]
        containers = *spec.get("initContainers", ()), *spec["containers"]
        for mount in (mount for container in containers for mount in container.get("volumeMounts", ())):
            (root := self._folder / pod / mount["name"]).mkdir(parents=True, exist_ok=True)
            text = re.sub(rf"(?<![\w/]){mount['mountPath']}(?![\w-])", str(root), text)
        return text

    def _process(self, pod, container):
        environment = {"PATH": PATH}
        for source in container.get("envFrom", ()):
            environment |= self.secrets[source["secretRef"]["name"]]
        for variable in container.get("env", ()):
            entry = variable.get("valueFrom", {}).get("secretKeyRef")
            value = self.secrets[entry["name"]][entry["key"]] if entry else variable["value"]
            environment[variable["name"]] = self.resolved(value)
        words = container.get("command", ENTRYPOINT if container["image"].startswith("partywall:") else [])
        words = [self._mounted(pod, self.resolved(word)) for word in (*words, *container.get("args", ()))]
        words = [word.replace("0.0.0.0", self.address(pod)) for word in words]
        words = [re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], word) for word in words]
        if words[0] == "vllm":
            flags = [word for word in words if word.startswith(("--host=", "--port="))]
            if "--scheduler-cls=partywall.vllm.Scheduler" in words:
                assert environment["PARTYWALL_CONTROL"] == "0.0.0.0:8001"
                flags.append("--shares")
            words = ["python", "-m", "partywall.sim", *flags]
        return words, environment

    def _is_ready(self, pod):
        assert self._started[pod].poll() is None, self.log(pod)
        (container,) = self.pods[pod]["spec"]["containers"]
        probe = container["readinessProbe"].get("httpGet") or container["readinessProbe"]["tcpSocket"]
        (port,) = (each["containerPort"] for each in container["ports"] if each["name"] == probe["port"])
        try:
            if "path" in probe:
                urllib.request.urlopen(f"http://{self.address(pod)}:{port}{probe['path']}", timeout=5).close()
            else:
                socket.create_connection((self.address(pod), port), 5).close()
        except OSError:
            return False
        return True


def project(root, files):
    """Writes the files as the kubelet does: each is a link through `..data`, which one rename moves to a new folder."""
    root.mkdir(parents=True, exist_ok=True)
    if {path.name: path.read_text() for path in root.glob("..data/*")} == files:
        return
    fresh = Path(tempfile.mkdtemp(dir=root, prefix=".."))
    for name, text in files.items():
        (fresh / name).write_text(text)
    (root / "..next").symlink_to(fresh.name)
    (root / "..next").replace(root / "..data")
    for name in files:
        if not (root / name).is_symlink():
            (root / name).symlink_to(f"..data/{name}")


def test_the_example_calibrates_serves_each_team_and_takes_new_keys(tmp_path):
    text = (DEPLOY / "policy.yaml").read_text().replace("engine: vllm", "engine: vllm\n    canary_kb: 1")
    with contextlib.ExitStack() as stack:
        node = Node(tmp_path, stack)
        node.take(render(values_for(text, calibration={"enabled": True, "args": ["--max-seconds", 2, "--force"]})))
        node.start("stock", "partywall-private", "partywall-store", "partywall-clinic-store")
        (path := tmp_path / "calibrated.yaml").write_text(node.run_job("partywall-calibration-1"))
        assert load_policy(path).backends[1].config.ticks and "# For the release" in path.read_text()

        # What the Job measured follows this host's load, and would make the rest of the test follow it too.
        text = text.replace("    tenants: [", f"    ticks: {json.dumps(TICKS)}\n    tenants: [")
        node.take(render(values_for(text)))
        node.wait_until_ready()
        node.start("partywall", "partywall-clinic")

        def status(service, team):
            return post(node.resolved(f"http://{service}:8400"), team, chat(max_tokens=4))[0]

        for team in TEAMS:
            own, other = ("partywall-clinic", "partywall")[:: 1 if team == "clinic" else -1]
            eventually(lambda own=own, team=team: status(own, team) == 200, 200)
            assert status(other, team) == 401
        with socket.create_connection((node.address("partywall-store"), 6379)) as store:
            store.sendall(b"PING\r\n")
            assert store.recv(100).startswith(b"-NOAUTH")

        # The kubelet can bring a new policy before the Secret's new entry. Then only the Secret changes.
        new = "  - {name: shop, keys: [{file: /etc/partywall-secret/SHOP_KEY}]}\nstore:"
        node.take(objects := render(values_for(text.replace("store:", new))))
        eventually(lambda: "SHOP_KEY is missing" in node.log("partywall"))
        node.secrets["partywall"] |= {"SHOP_KEY": "shop-key", "CLINIC_KEY": "rotated-key"}
        node.take(objects)
        eventually(lambda: status("partywall", "shop") == status("partywall-clinic", "rotated") == 200)
        assert status("partywall-clinic", "clinic") == 401
        node.wait_until_ready()
        assert node.stop("partywall") == 0
