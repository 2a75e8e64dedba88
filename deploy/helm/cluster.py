"""A Kubernetes control plane on loopback: etcd, the API server and three controllers.

It has no node, so no container runs.
"""

import json
import os
import ssl
import subprocess
from http.client import HTTPSConnection
from pathlib import Path

from support import PATIENCE, Object, expect, free_port, make_certificate, start, wait


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder, self.port = folder, free_port()
        self.servers: dict[str, subprocess.Popen[bytes]] = {}
        folder.mkdir(mode=0o700)
        # One throwaway certificate is the authority, every server and the administrator.
        make_certificate(folder, "/O=system:masters/CN=check")
        cert, key, kubeconfig = folder / "tls.crt", folder / "tls.key", folder / "kubeconfig"
        self.tls = ssl.create_default_context(cafile=cert)
        self.tls.load_cert_chain(cert, key)
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(cert)}
        user = {"client-certificate": str(cert), "client-key": str(key)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "check", "cluster": cluster}],
            "users": [{"name": "check", "user": user}],
            "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check"}}],
            "current-context": "check",
        }
        kubeconfig.touch(mode=0o600)
        kubeconfig.write_text(json.dumps(config))
        # Any other variable, such as HELM_KUBEAPISERVER or a proxy's, could lead to a real cluster.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(kubeconfig)}

        store, peer = (f"https://127.0.0.1:{free_port()}" for _ in range(2))
        self.serve(
            "etcd",
            f"""--name=check --data-dir=data --logger=zap --enable-grpc-gateway=false
            --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
            --initial-cluster=check={peer} --unsafe-no-fsync
            --cert-file=../tls.crt --key-file=../tls.key
            --client-cert-auth --trusted-ca-file=../tls.crt
            --peer-cert-file=../tls.crt --peer-key-file=../tls.key
            --peer-client-cert-auth --peer-trusted-ca-file=../tls.crt""",
        )
        # The API server exits if it has to wait long for etcd.
        health = int(store.rpartition(":")[2]), "/health"
        wait("etcd is healthy", lambda: self.is_up(*health))
        self.serve(
            "kube-apiserver",
            f"""--bind-address=127.0.0.1 --secure-port={self.port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --tls-cert-file=../tls.crt --tls-private-key-file=../tls.key
            --client-ca-file=../tls.crt --anonymous-auth=false
            --etcd-servers={store} --etcd-cafile=../tls.crt
            --etcd-certfile=../tls.crt --etcd-keyfile=../tls.key
            --service-account-issuer=https://127.0.0.1:{self.port}
            --service-account-key-file=../tls.crt --service-account-signing-key-file=../tls.key
            --service-cluster-ip-range=10.0.0.0/24 --enable-priority-and-fairness=false
            --request-timeout={PATIENCE}s""",
        )
        wait("the API server is ready", lambda: self.is_up(self.port, "/readyz"))
        self.serve(
            "kube-controller-manager",
            """--kubeconfig=../kubeconfig --secure-port=0 --leader-elect=false
            --controllers=statefulset-controller,disruption-controller,garbage-collector-controller""",
        )

    def serve(self, program: str, flags: str) -> None:
        home = self.folder / program
        home.mkdir()
        with (home / "stderr.log").open("w") as log:
            line = [program, *flags.split()]
            self.servers[program] = start(line, cwd=home, env=self.env, stderr=log)

    def send(self, port: int, method: str, path: str, body: Object | None) -> tuple[int, bytes]:
        for program, process in self.servers.items():
            expect(f"the exit status of {program}", process.poll(), None)
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=self.tls)
        try:
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": kind})
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def is_up(self, port: int, path: str) -> bool:
        try:
            return self.send(port, "GET", path, None)[0] == 200
        except OSError:
            return False

    def request(self, method: str, path: str, body: Object | None = None) -> tuple[int, Object]:
        """Polling goes through here, since each run of kubectl costs far more CPU."""
        status, text = self.send(self.port, method, path, body)
        return status, json.loads(text)

    def get(self, path: str) -> Object:
        status, found = self.request("GET", path)
        expect(f"GET {path}: {found}", status, 200)
        return found

    def attempt(self, *line: str) -> subprocess.CompletedProcess[str]:
        """Runs helm or kubectl against this cluster."""
        return subprocess.run(line, env=self.env, capture_output=True, text=True)

    def run(self, *line: str) -> str:
        done = self.attempt(*line)
        expect(f"{' '.join(line)}: {done.stderr}", done.returncode, 0)
        expect(f"{' '.join(line)} warns: {done.stderr}", "warning" in done.stderr.lower(), False)
        return done.stdout
