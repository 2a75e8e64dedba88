"""For scripts/check-deploy: installs, upgrades and uninstalls the chart at a real API server.

Usage: check_cluster.py FOLDER. There is no kubelet, so this reports the pods' status itself.
"""

import shutil
import sys
from pathlib import Path

from cluster import Cluster
from support import CHART, HERE, ONE, SEVERAL, Object, cleanup, expect, wait

WORK = Path(sys.argv[1])
CORE = "/api/v1/namespaces/mcp"
STATEFUL_SET = "/apis/apps/v1/namespaces/mcp/statefulsets/leasegate"
BUDGET = "/apis/policy/v1/namespaces/mcp/poddisruptionbudgets/leasegate"
INGRESS = "/apis/networking.k8s.io/v1/namespaces/mcp/ingresses/leasegate"
KINDS = "statefulset,pod,service,configmap,serviceaccount,networkpolicy,ingress,poddisruptionbudget"


class Release:
    """The release `leasegate` in a namespace that enforces the `restricted` Pod Security level."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        for namespace in ("mcp", "tools"):
            cluster.run("kubectl", "create", "namespace", namespace)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.run("kubectl", "label", "namespace", "mcp", *levels)

    def line(self, verb: str, *values: str, chart: Path = CHART) -> list[str]:
        # Server-side apply refuses an unknown or repeated field.
        return ["helm", verb, "leasegate", str(chart), "-n", "mcp", "--server-side=true", *values]

    def apply(self, verb: str, *values: str, replicas: int) -> None:
        self.cluster.run(*self.line(verb, *values))
        self.roll_out(replicas)

    def refuse(self, reason: str, verb: str, *values: str) -> None:
        done = self.cluster.attempt(*self.line(verb, *values))
        expect(f"refused for {reason}: {done.stderr}", done.returncode and reason in done.stderr)

    def uninstall(self) -> None:
        self.cluster.run("helm", "uninstall", "leasegate", "-n", "mcp")
        wait("the pods are deleted", lambda: not self.uids("pods"))

    def objects(self) -> set[str]:
        """Everything with the release's label in any namespace, except claims."""
        label = "app.kubernetes.io/instance=leasegate"
        return set(self.cluster.run("kubectl", "get", KINDS, "-Al", label, "-o", "name").split())

    def uids(self, kind: str) -> dict[str, str]:
        found = [each["metadata"] for each in self.cluster.get(f"{CORE}/{kind}")["items"]]
        return {each["name"]: each["uid"] for each in found if "deletionTimestamp" not in each}

    def exists(self, path: str) -> bool:
        status, found = self.cluster.request("GET", path)
        expect(f"GET {path}: {found}", status in (200, 404))
        return status == 200

    def report(self, pod: str, *, ready: bool) -> None:
        """The pod must be running, since no budget protects a pending one."""
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
        code, said = self.cluster.request("PATCH", f"{CORE}/pods/{pod}/status", {"status": status})
        # A rollout may just have deleted the pod.
        expect(f"the status of {pod}: {said}", code in (200, 404, 409))

    def roll_out(self, replicas: int) -> None:
        def is_done() -> bool:
            for pod in self.cluster.get(f"{CORE}/pods")["items"]:
                if pod["status"]["phase"] == "Pending":
                    self.report(pod["metadata"]["name"], ready=True)
            found = self.cluster.get(STATEFUL_SET)
            status = found["status"]
            counts = {status.get(key) for key in ("replicas", "readyReplicas", "updatedReplicas")}
            is_seen = status.get("observedGeneration") == found["metadata"]["generation"]
            return is_seen and counts == {replicas}

        wait(f"{replicas} pods are admitted and up to date", is_done)

    def await_healthy(self, count: int) -> None:
        def is_counted() -> bool:
            status = self.cluster.get(BUDGET)["status"]
            return (status["expectedPods"], status["currentHealthy"]) == (3, count)

        wait(f"the budget counts {count} healthy pods", is_counted)

    def evict(self, pod: str) -> tuple[int, Object]:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        return self.cluster.request("POST", f"{CORE}/pods/{pod}/eviction", eviction)


def check_one_replica(release: Release) -> None:
    release.apply("install", *ONE, replicas=1)
    expect("the claims", set(release.uids("persistentvolumeclaims")), {"state-leasegate-0"})
    expect("an Ingress", release.exists(INGRESS))
    expect("a budget for one replica", release.exists(BUDGET), False)

    pods = release.uids("pods")
    closed = ["--set", "ingress.enabled=false", "--set-json", "networkPolicy.clients=[]"]
    # The chart sets this variable too, and the server refuses a name that is there twice.
    variable = 'env=[{"name": "LEASEGATE_LOG_FORMAT", "value": "text"}]'
    release.apply("upgrade", *ONE, *closed, "--set-json", variable, replicas=1)
    expect("the pod is replaced", release.uids("pods") != pods)
    expect("an Ingress that was turned off", release.exists(INGRESS), False)
    expect("evicting the only replica", release.evict("leasegate-0")[0], 201)
    release.uninstall()


def check_scaling_up(release: Release) -> None:
    release.apply("install", *ONE, replicas=1)
    claims = release.uids("persistentvolumeclaims")
    more = ["--reset-then-reuse-values", "-f", str(HERE / "replicas.yaml")]
    release.refuse("first upgrade with --set replicas=1", "upgrade", *more)
    release.apply("upgrade", *more, "--set", "replicas=1", replicas=1)
    release.apply("upgrade", *more, replicas=3)
    grown = release.uids("persistentvolumeclaims")
    expect("the claims", set(grown), {f"state-leasegate-{n}" for n in range(3)})
    expect("the first replica keeps its claim", claims.items() <= grown.items())

    release.apply("upgrade", *SEVERAL, "--set", "replicas=2", replicas=2)
    expect(
        "the release has its Ingress", "ingress.networking.k8s.io/leasegate" in release.objects()
    )
    release.uninstall()
    expect("what uninstalling leaves", release.objects(), set())
    expect("the claims outlast both", release.uids("persistentvolumeclaims"), grown)


def check_budget(release: Release) -> None:
    values = [*SEVERAL, "--set", "ingress.controller=ingress-nginx"]
    release.apply("install", *values, replicas=3)
    release.await_healthy(3)
    expect("the first eviction", release.evict("leasegate-0")[0], 201)
    release.await_healthy(2)
    status, said = release.evict("leasegate-1")
    expect(f"a second eviction: {said}", (status, "needs 2 healthy" in str(said)), (429, True))

    release.report("leasegate-1", ready=False)
    release.await_healthy(1)
    expect("evicting a replica that is not ready", release.evict("leasegate-1")[0], 201)
    expect("evicting the last ready replica", release.evict("leasegate-2")[0], 429)
    release.cluster.run(
        *release.line("upgrade", *values, "--set=podDisruptionBudget.enabled=false")
    )
    expect("the same without the budget", release.evict("leasegate-2")[0], 201)

    release.refuse("Forbidden: updates to", "upgrade", *values, "--set", "persistence.size=32Gi")
    release.uninstall()


def check_controls(release: Release) -> None:
    """Shows that this server would have refused a faulty chart."""
    release.refuse("field not declared", "install", *ONE, "--set", "resources.limit.cpu=1")
    release.uninstall()

    chart = shutil.copytree(CHART, WORK / "escalating")
    template = chart / "templates/statefulset.yaml"
    template.write_text(template.read_text().replace("Escalation: false", "Escalation: true"))
    done = release.cluster.attempt(*release.line("install", *ONE, chart=chart))
    expect(f"a warning: {done.stderr}", "would violate PodSecurity" in done.stderr)

    def is_refused() -> bool:
        events = release.cluster.get(f"{CORE}/events?fieldSelector=reason=FailedCreate")["items"]
        return any("violates PodSecurity" in event["message"] for event in events)

    wait("a pod that may gain privileges is refused", is_refused)
    wait("no pod is left", lambda: not release.uids("pods"))


with cleanup:
    release = Release(Cluster(WORK / "cluster"))
    check_one_replica(release)
    check_scaling_up(release)
    check_budget(release)
    check_controls(release)
