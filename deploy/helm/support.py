"""What the chart's checks share: the examples, assertions, and processes that end with the run."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CHART = HERE / "leasegate"
ONE = ["-f", str(HERE / "one-replica.yaml")]
SEVERAL = [*ONE, "-f", str(HERE / "replicas.yaml")]
# In seconds. Only a failure takes this long, and the machine may be very busy.
PATIENCE = 300
Object = dict[str, Any]
cleanup = ExitStack()

# By default SIGTERM would skip the cleanup, and leave the servers running.
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))


def expect(what: str, got: object, wanted: object = True) -> None:
    if got != wanted:
        sys.exit(f"{what}: expected {wanted!r}, got {got!r}")


def wait(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        expect(what, time.monotonic() < deadline)
        time.sleep(0.1)


def free_port() -> int:
    """It stays bound, so that nothing else is handed it. A listener can still have it."""
    held = cleanup.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return int(held.getsockname()[1])


def start(line: list[str], **options: Any) -> subprocess.Popen[bytes]:  # noqa: ANN401
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, **options)
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    return process


def make_certificate(folder: Path, subject: str) -> None:
    """Writes tls.key and a self-signed tls.crt for 127.0.0.1."""
    names = f"-subj {subject} -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    line = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {names}"
    subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
