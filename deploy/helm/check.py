"""For scripts/check-deploy: renders the chart, tests its network policies and runs its config.

Usage: check.py BINARY FOLDER. It leaves one replica's /metrics in FOLDER/metrics.
"""

import json
import ssl
import subprocess
import sys
import threading
import tomllib
from collections.abc import Callable
from http.client import HTTPConnection, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from secrets import token_hex

import yaml
from support import (
    CHART,
    HERE,
    ONE,
    SEVERAL,
    Object,
    cleanup,
    expect,
    free_port,
    make_certificate,
    start,
    wait,
)

BINARY, WORK = sys.argv[1], Path(sys.argv[2])
SECRETS = {key: token_hex(32) for key in ("secret", "redis-password", "metrics-key")}
Pod = tuple[str, dict[str, str]]


def helm(*values: str, release: str = "leasegate") -> subprocess.CompletedProcess[str]:
    line = ["helm", "template", release, str(CHART), "-n", "mcp", *values]
    return subprocess.run(line, capture_output=True, text=True)


def render(*values: str) -> list[Object]:
    done = helm(*values)
    expect(f"helm template: {done.stderr}", done.returncode, 0)
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def find(objects: list[Object], kind: str, name: str = "leasegate") -> Object:
    (found,) = [o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name)]
    return found


def settings(objects: list[Object]) -> Object:
    return tomllib.loads(find(objects, "ConfigMap")["data"]["leasegate.toml"])


def refused(reason: str, *values: str, release: str = "leasegate") -> None:
    done = helm(*values, release=release)
    expect(f"refused for {reason}: {done.stderr}", done.returncode and reason in done.stderr)


def check_refusals() -> None:
    for setting, reason in {
        "replicas=2": "several replicas need",
        "replica=2": "replica",
        "config.upstreams.crm.url=http://crm/mcp": "nothing guards upstream crm",
        "config.secret=text": "secret",
        "config.store.redis=redis://r,config.store.password=text": "password",
        "config.store.redis=redis://r,replicas=2,config.upstreams.p.command={p}": "is a program",
        "networkPolicy.admin[0].podSelector.matchLabel.a=b": "matchLabel",
        "ingress.host=": "ingress.host is empty",
        "ingress.host=*.example.com": "/ingress/host",
        "ingress.tlsSecret=": "tokens in clear",
        "ingress.className=": "ingress.className is empty",
        "ingress.controller=": "ingress.controller is empty",
        "ingress.controller=nginx": "/ingress/controller",
        "config.public_url=http://mcp.example.com": "the Ingress serves",
        "config.public_url=https://mcp.example.com.example.org": "the Ingress serves",
        "config.public_url=https://mcp.example.com/gateway": "the Ingress serves",
        "tlsSecret=leasegate-tls": "name a ServersTransport",
        "podDisruptionBudget.maxUnavailable=0": "maxUnavailable",
    }.items():
        refused(reason, *ONE, "--set", setting)
    refused("could not reach the gateway", *ONE, "--set-json", "networkPolicy.clients=[]")
    refused("start with a letter", *ONE, release="1st")


def check_ingress(one: list[Object], several: list[Object]) -> None:
    def annotations(objects: list[Object], kind: str) -> dict[str, str]:
        found = find(objects, kind)["metadata"].get("annotations", {})
        return {key.partition("/")[2]: value for key, value in found.items()}

    bare = render("--set", "config.upstreams.p.command={p}")
    expect("an Ingress by default", "Ingress" in {each["kind"] for each in bare}, False)
    expect("the default idle time", "header_time" in settings(bare)["limits"], False)
    expect("the idle time behind an Ingress", settings(one)["limits"]["header_time"], "100s")

    # This example opens the admin port, to which the Ingress must not lead.
    spec = find(several, "Ingress")["spec"]
    ((path,),) = [rule["http"]["paths"] for rule in spec["rules"]]
    backend = path["backend"]["service"]
    (port,) = find(several, "Service", backend["name"])["spec"]["ports"]
    expect("the backend", (backend["port"]["name"], port["targetPort"]), (port["name"], "mcp"))
    expect("the hosts with TLS", spec["tls"][0]["hosts"], [spec["rules"][0]["host"]])

    expect("Traefik serves only TLS", annotations(one, "Ingress"), {"router.tls": "true"})
    expect("Traefik to a plain gateway", annotations(one, "Service"), {})
    expect("Traefik to TLS", annotations(several, "Service")["service.serversscheme"], "https")
    nginx = ["--set", "ingress.controller=ingress-nginx"]
    plain = annotations(render(*ONE, *nginx), "Ingress")
    expect("ingress-nginx redirects", plain["force-ssl-redirect"], "true")
    expect("ingress-nginx to a plain gateway", plain["backend-protocol"], "HTTP")

    own = 'ingress.annotations={"nginx.ingress.kubernetes.io/proxy-body-size": "1m"}'
    url = "https://mcp.example.com:8443"
    config = f"config.public_url={url},config.limits.header_time=10s"
    changed = render(*SEVERAL, *nginx, "--set-json", own, "--set", config)
    wanted = plain | {"backend-protocol": "HTTPS", "proxy-body-size": "1m"}
    expect("with TLS and the user's annotation", annotations(changed, "Ingress"), wanted)
    expect("the user's URL", settings(changed)["public_url"], url)
    expect("the user's idle time", settings(changed)["limits"]["header_time"], "10s")


def paths(objects: list[Object], **others: Pod) -> set[str]:
    """Every open connection to or from the gateway or a server, by Kubernetes's rules."""
    pods: dict[str, Pod] = {
        "gateway": ("mcp", find(objects, "StatefulSet")["spec"]["template"]["metadata"]["labels"]),
        "docs": ("mcp", {"app": "docs"}),
        "balancer": ("ingress", {}),
        "prometheus": ("monitoring", {"app.kubernetes.io/name": "prometheus"}),
        "dns": ("kube-system", {"k8s-app": "kube-dns"}),
        "dashboard": ("monitoring", {}),
        "neighbour": ("mcp", {}),
        **others,
    }
    pods["foreign-twin"] = ("other", pods["gateway"][1])
    pods["other-release"] = ("mcp", {**pods["gateway"][1], "app.kubernetes.io/instance": "other"})

    def selects(selector: Object, labels: dict[str, str]) -> bool:
        expect("a selector has only labels", set(selector) <= {"matchLabels"})
        return bool(selector.get("matchLabels", {}).items() <= labels.items())

    def is_peer(peer: Object, home: str, pod: Pod) -> bool:
        name = "kubernetes.io/metadata.name"
        spaces = peer.get("namespaceSelector", {"matchLabels": {name: home}})
        return selects(spaces, {name: pod[0]}) and selects(peer.get("podSelector", {}), pod[1])

    def allows(way: str, side: str, own: Pod, other: Pod, port: int) -> bool:
        policies = [
            o["spec"]
            for o in objects
            if (o["kind"], o["metadata"]["namespace"]) == ("NetworkPolicy", own[0])
            and way in o["spec"]["policyTypes"]
            and selects(o["spec"]["podSelector"], own[1])
        ]
        return not policies or any(
            (not rule.get(side) or any(is_peer(peer, own[0], other) for peer in rule[side]))
            and (not rule.get("ports") or any(p["port"] == port for p in rule["ports"]))
            for policy in policies
            for rule in policy.get(way.lower()) or []
        )

    return {
        f"{a} > {b}:{port}"
        for a, source in pods.items()
        for b, target in pods.items()
        for port in (53, 443, 3001, 6379, 8080, 8700, 8701)
        if a != b
        and (a == "gateway" or b in ("gateway", "docs", *others))
        and allows("Egress", "to", source, target, port)
        and allows("Ingress", "from", target, source, port)
    }


def check_network(one: list[Object], several: list[Object]) -> None:
    closed = {"gateway > docs:3001", "gateway > dns:53"}
    nobody = render(
        *ONE, "--set", "ingress.enabled=false", "--set-json", "networkPolicy.clients=[]"
    )
    expect("without clients", paths(nobody), closed)
    usual = closed | {"balancer > gateway:8700"}
    expect("with one replica", paths(one), usual)
    more = {"gateway > redis:6379", "gateway > reports:8080", "reports > gateway:8700"}
    found = paths(several, redis=("mcp", {"app": "redis"}), reports=("tools", {"app": "reports"}))
    expect("with several", found, usual | more | {"prometheus > gateway:8701"})
    labels = find(several, "StatefulSet")["spec"]["template"]["metadata"]["labels"]
    found = paths(several, twin=("mcp", labels))
    between = {path for path in found if path.startswith(("gateway > twin", "twin > gateway"))}
    expect("between replicas", between, {"gateway > twin:8700", "twin > gateway:8700"})


def check_pod(objects: list[Object], admin: str) -> None:
    pod = find(objects, "StatefulSet")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    config = settings(objects)
    expect("non-root", pod["securityContext"]["runAsNonRoot"])
    expect("read-only root", container["securityContext"]["readOnlyRootFilesystem"])
    expect("admin port", config["admin"]["listen"], admin)
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    drain = int(config["limits"]["drain_time"].removesuffix("s"))
    expect("time to drain", pod["terminationGracePeriodSeconds"] > pause + drain)


class Server(BaseHTTPRequestHandler):
    """An MCP server that answers `get_late` only once it has been cancelled."""

    called, cancelled = threading.Event(), threading.Event()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        result = {"content": [], "protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        if request["method"] == "notifications/cancelled":
            self.cancelled.set()
        elif request.get("params", {}).get("name") == "get_late":
            self.called.set()
            self.cancelled.wait(30)
        self.send_response(200 if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if "id" in request:
            answer = {"jsonrpc": "2.0", "id": request["id"], "result": result}
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_: object) -> None:
        pass


class Replica:
    """The pod's command, with its volumes under a folder and every address on loopback."""

    def __init__(self, objects: list[Object], name: str, peers: dict[str, str]) -> None:
        stateful = find(objects, "StatefulSet")["spec"]
        (self.container,) = stateful["template"]["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in stateful["template"]["spec"]["volumes"]}
        self.root = WORK / name
        folders = {}
        for mount in self.container["volumeMounts"]:
            folder = folders[mount["name"]] = self.root / mount["mountPath"][1:]
            volume, files = volumes.get(mount["name"], {}), {}
            if "configMap" in volume:
                files = find(objects, "ConfigMap", volume["configMap"]["name"])["data"]
            elif "secret" in volume:
                tls = {file: (WORK / file).read_text() for file in ("tls.crt", "tls.key")}
                files = {"leasegate": SECRETS, "leasegate-tls": tls}[volume["secret"]["secretName"]]
            # As the kubelet lays them out.
            (folder / "..1").mkdir(parents=True)
            (folder / "..data").symlink_to("..1")
            for file, text in files.items():
                (folder / "..1" / file).write_text(text)
                (folder / file).symlink_to(f"..data/{file}")
        self.claim = folders[stateful["volumeClaimTemplates"][0]["metadata"]["name"]]

        self.env = {each["name"]: each["value"] for each in self.container["env"]}
        for path in ("LEASEGATE_CONFIG", "HOME"):
            self.env[path] = f"{self.root}{self.env[path]}"
        file = Path(self.env["LEASEGATE_CONFIG"])
        text = file.read_text()
        config = tomllib.loads(text)
        moved = {config["state_dir"]: f"{self.root}{config['state_dir']}"}
        moved |= {each["url"]: peers["server"] for each in config["upstreams"].values()}
        moved |= {config["store"]["redis"]: peers["redis"]} if "store" in config else {}
        free = {at: free_port() for at in (config["listen"], config["admin"]["listen"])}
        moved |= {at: f"127.0.0.1:{port}" for at, port in free.items()}
        for old, new in moved.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        file.write_text(text)
        # Only a port that the container declares, and that the pod's address would have.
        self.ports = {
            p["name"]: free[f"0.0.0.0:{p['containerPort']}"] for p in self.container["ports"]
        }
        self.scheme = "HTTPS" if "tls" in config else "HTTP"
        self.log = self.root / "stderr.log"
        with self.log.open("w") as log:
            self.process = start([BINARY, *self.container["args"]], env=self.env, stderr=log)

    def send(
        self, scheme: str, port: str, path: str, headers: dict[str, str], body: str | None = None
    ) -> tuple[int, str, str]:
        address = f"127.0.0.1:{self.ports[port]}"
        if scheme == "HTTPS":
            trust = ssl.create_default_context(cafile=WORK / "tls.crt")
            connection: HTTPConnection = HTTPSConnection(address, timeout=30, context=trust)
        else:
            connection = HTTPConnection(address, timeout=30)
        connection.request("POST" if body else "GET", path, body, headers)
        with connection.getresponse() as answer:
            return answer.status, answer.read().decode(), answer.getheader("Mcp-Session-Id", "")

    def probe(self, kind: str) -> int:
        expect("the gateway's exit status", self.process.poll(), None)
        get = self.container[f"{kind}Probe"]["httpGet"]
        try:
            return self.send(get["scheme"], get["port"], get["path"], {})[0]
        except ConnectionRefusedError:
            return 0

    def pass_probe(self, kind: str) -> None:
        wait(f"the {kind} probe passes", lambda: self.probe(kind) == 200)

    def pass_probes(self) -> None:
        for kind in ("startup", "liveness", "readiness"):
            self.pass_probe(kind)

    def key(self) -> str:
        line = [BINARY, "keys", "create", "--principal", "reader"]
        return subprocess.check_output(
            line, env=self.env, stderr=subprocess.PIPE, text=True
        ).strip()

    def session(self, key: str) -> Callable[..., str]:
        headers = {
            "Host": "leasegate.mcp.svc:8700",
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }

        def call(method: str, params: Object, **more: int) -> str:
            body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more})
            _, text, session = self.send(self.scheme, "mcp", "/docs/mcp", headers, body)
            headers.update({"Mcp-Session-Id": session} if session else {})
            return text

        client = {"name": "check", "version": "1"}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        call("initialize", hello, id=0)
        return call

    def obey_policy(self, key: str) -> None:
        call = self.session(key)
        read, write = (call("tools/call", {"name": tool}, id=1) for tool in ("get_a", "update"))
        expect(f"a read is allowed: {read}", '"content":[]' in read.replace(" ", ""))
        expect(f"a write is denied: {write}", '"deny"' in write)

    def serve_ingress(self, host: str) -> None:
        """Sends what a controller would pass on."""

        def get(path: str, name: str = host) -> tuple[int, str, str]:
            bearer = f"Bearer {SECRETS['metrics-key']}"
            return self.send(self.scheme, "mcp", path, {"Host": name, "Authorization": bearer})

        metadata = "/.well-known/oauth-protected-resource/docs/mcp"
        status, text, _ = get(metadata)
        expect(f"the metadata at the Ingress's host: {text}", status, 200)
        expect("the resource", json.loads(text)["resource"], f"https://{host}/docs/mcp")
        expect("another host", get(metadata, "other.example.com")[0], 421)
        expect("/metrics through the Ingress", get("/metrics")[0], 404)

    def answer_to_names(self, domain: str) -> None:
        """Each name by which a pod can reach the Service, and none of another Service."""
        own = ["leasegate", "leasegate.mcp", "leasegate.mcp.svc", f"leasegate.mcp.svc.{domain}"]
        for name in [*own, f"leasegate.other.svc.{domain}", "leasegate.mcp.svc.example.com"]:
            path, host = "/.well-known/oauth-protected-resource/docs/mcp", f"{name}:8700"
            status, _, _ = self.send(self.scheme, "mcp", path, {"Host": host})
            expect(f"the status under {name}", status, 200 if name in own else 421)

    def metrics(self) -> str:
        bearer = {"Authorization": f"Bearer {SECRETS['metrics-key']}"}
        status, text, _ = self.send("HTTP", "admin", "/metrics", bearer)
        expect("/metrics with the viewer's key", status, 200)
        return text

    def stop(self) -> None:
        self.process.terminate()
        expect("the exit status after SIGTERM", self.process.wait(30), 0)
        expect("receipts are on the claim", any(self.claim.rglob("*.jsonl")))
        lines = self.log.read_text().splitlines()
        expect("the log is JSON", bool(lines) and all(json.loads(line) for line in lines))


def run(one: list[Object], several: list[Object]) -> None:
    make_certificate(WORK, "/CN=check")
    server, port = ThreadingHTTPServer(("127.0.0.1", 0), Server), free_port()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    line = f"--bind 127.0.0.1 --port {port} --requirepass {SECRETS['redis-password']}"
    redis = start(["redis-server", str(HERE.parent / "redis.conf"), *line.split()], cwd=WORK)
    peers = {
        "server": f"http://127.0.0.1:{server.server_port}/mcp",
        "redis": f"redis://127.0.0.1:{port}",
    }
    count = find(several, "StatefulSet")["spec"]["replicas"]
    replicas = [Replica(several, f"replica-{n}", peers) for n in range(count)]

    alone = Replica(one, "alone", peers)
    alone.pass_probes()
    alone.obey_policy(alone.key())
    alone.serve_ingress(find(one, "Ingress")["spec"]["rules"][0]["host"])
    alone.answer_to_names("cluster.local")
    alone.stop()

    for replica in replicas:
        replica.pass_probes()
    key, first = replicas[-1].key(), replicas[0]
    for replica in replicas:
        replica.obey_policy(key)
    first.serve_ingress(find(several, "Ingress")["spec"]["rules"][0]["host"])
    first.answer_to_names("west.internal")

    # Some counters appear only with their first count.
    first.session("wrong")
    call = first.session(key)
    threading.Thread(
        target=call, args=("tools/call", {"name": "get_late"}), kwargs={"id": 2}
    ).start()
    wait("the server is called", Server.called.is_set)
    call("notifications/cancelled", {"requestId": 2})
    wait("a late answer is counted", lambda: "went_on_after_cancel_total{" in first.metrics())
    (WORK / "metrics").write_text(first.metrics())
    expect("/metrics without a key", first.send("HTTP", "admin", "/metrics", {})[0], 401)

    redis.kill()
    wait("not ready without Redis", lambda: first.probe("readiness") == 503)
    expect("alive without Redis", first.probe("liveness"), 200)
    wait("the outage is in /metrics", lambda: "\nleasegate_store_up 0" in first.metrics())
    for replica in replicas:
        replica.stop()


with cleanup:
    one = render(*ONE)
    several = render(*SEVERAL, "--set", "drainSeconds=120,clusterDomain=west.internal")
    check_refusals()
    check_ingress(one, several)
    check_network(one, several)
    check_pod(one, "127.0.0.1:8701")
    check_pod(several, "0.0.0.0:8701")
    run(one, several)
