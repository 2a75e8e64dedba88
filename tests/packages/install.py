"""Installs each package outside the checkout, and runs the README's first command with it.

Usage: install.py DIST [--from-source PROFILE]

DIST is what scripts/package wrote. With --from-source, `cargo install` is tried too, from the
crate and from the repository's last commit.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PEERS = ROOT / "tests/peers/node_modules/.bin"
PATIENCE_SECONDS = 120


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def only(folder: Path, pattern: str) -> Path:
    (file,) = folder.glob(pattern)
    return file


def post(url: str, headers: dict[str, str], message: dict[str, Any]) -> tuple[int, str, str]:
    """Returns the status, the session and the body."""
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    kinds = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(url, body, kinds | headers)
        with direct.open(request, timeout=PATIENCE_SECONDS) as answer:
            return answer.status, answer.headers["Mcp-Session-Id"], answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, "", refusal.read().decode()


def printed_settings(gateway: subprocess.Popen[bytes], out: Path) -> dict[str, Any]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while "\n}\n" not in (said := out.read_text()):
        assert gateway.poll() is None and time.monotonic() < deadline, f"it did not start: {said}"
        time.sleep(0.05)
    return dict(json.loads(said[said.index("{") :])["mcpServers"]["leasegate"])


def serves_a_folder(name: str, binary: Path, work: Path) -> None:
    """Reads a file through the gateway, with no Rust on PATH, until its key is revoked."""
    home = Path(tempfile.mkdtemp(dir=work))
    folder, out = home / "notes", home / "out"
    folder.mkdir()
    (folder / "note.txt").write_text("read through the gateway")
    environment = {"HOME": str(home), "PATH": str(PEERS)}
    line = [str(binary), "serve", "--listen", "127.0.0.1:0", "--", "mcp-server-filesystem", "."]
    with out.open("w") as log, (home / "err").open("w") as errors:
        gateway = subprocess.Popen(line, cwd=folder, env=environment, stdout=log, stderr=errors)
    try:
        settings = printed_settings(gateway, out)
        url, key = settings["url"], settings["headers"]
        client = {"name": "check", "version": "1"}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        _, session, said = post(url, key, {"id": 1, "method": "initialize", "params": hello})
        assert session, said
        headers = key | {"Mcp-Session-Id": session, "MCP-Protocol-Version": "2025-11-25"}
        post(url, headers, {"method": "notifications/initialized"})
        read = {"name": "read_text_file", "arguments": {"path": "note.txt"}}
        call = {"id": 2, "method": "tools/call", "params": read}
        status, _, said = post(url, headers, call)
        assert status == 200 and "read through the gateway" in said, said

        def leasegate(*words: str) -> bytes:
            return subprocess.check_output([binary, *words], cwd=folder, env=environment)

        (made,) = json.loads(leasegate("keys", "list", "--json"))["keys"]
        leasegate("revoke", "--principal", made["principal"])
        status, _, said = post(url, headers, call)
        assert status == 401, said
        leasegate("receipts", "verify")
    except BaseException:
        print((home / "err").read_text(), file=sys.stderr)
        raise
    finally:
        gateway.terminate()
        gateway.wait(PATIENCE_SECONDS)
    print(f"ok: {name}")


def check_lists(dist: Path) -> None:
    sums = only(dist, "*.sha256")
    listed = {name: digest for digest, name in map(str.split, sums.read_text().splitlines())}
    files = (file for file in dist.iterdir() if file != sums)
    assert listed == {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    sbom = json.loads(only(dist, "*.cdx.json").read_text())
    crates = {crate["name"] for crate in sbom["components"]}
    assert {"cedar-policy", "rustls"} <= crates and "proptest" not in crates, crates


def check_deb(deb: Path, work: Path) -> None:
    """It is only unpacked, since installing it would change this system."""
    root = work / "deb"
    run("dpkg-deb", "--raw-extract", deb, root)
    run("md5sum", "--check", "--quiet", "DEBIAN/md5sums", cwd=root)
    unit = (root / "usr/lib/systemd/system/leasegate.service").read_text()
    assert "\nExecStart=/usr/bin/leasegate serve\n" in unit, unit
    completions = root / "usr/share/bash-completion/completions/leasegate"
    assert "leasegate" in run("bash", "-c", '. "$0" && complete -p leasegate', completions)
    serves_a_folder("the .deb", root / "usr/bin/leasegate", work)


def check_from_source(profile: str, work: Path) -> None:
    # A shared target folder saves building the dependencies again.
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    run("cargo", "package", "--locked", "--no-verify", "--allow-dirty", "--target-dir", work)
    run("tar", "-xf", only(work / "package", "*.crate"), "-C", work)
    sources: dict[str, list[str | Path]] = {
        "the crate": ["--path", only(work, "leasegate-*/")],
        "git": ["--git", ROOT.as_uri()],
    }
    for name, source in sources.items():
        root = work / name
        options: list[str | Path] = ["--profile", profile, "--target-dir", target, "--root", root]
        run("cargo", "install", "--quiet", "--locked", *source, *options, cwd=work)
        serves_a_folder(f"cargo install from {name}", root / "bin/leasegate", work)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("dist", type=Path)
    parser.add_argument("--from-source")
    arguments = parser.parse_args()
    dist = arguments.dist.resolve()
    check_lists(dist)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary).resolve()
        run(sys.executable, "-m", "venv", work / "venv")
        pip = [str(work / "venv/bin/pip"), "install", "--disable-pip-version-check"]
        run(*pip, "--no-index", only(dist, "*.whl"))
        binary = work / "venv/bin/leasegate"
        assert b"9leasegate3cli" not in binary.read_bytes(), "the binary is not stripped"
        notices = only(work / "venv", "lib/*/*/*/licenses/LICENSE-THIRD-PARTY").read_text()
        assert "rustls v" in notices and "proptest v" not in notices
        serves_a_folder("the wheel", binary, work)

        with tarfile.open(only(dist, "*.tar.gz")) as archive:
            assert all(member.uid == 0 for member in archive)
        (work / "tar").mkdir()
        run("tar", "-xf", only(dist, "*.tar.gz"), "-C", work / "tar")
        serves_a_folder("the tarball", only(work / "tar", "*/leasegate"), work)

        if sys.platform == "linux" and shutil.which("dpkg-deb"):
            check_deb(only(dist, "*.deb"), work)
        else:
            print("not checked: the .deb, which is built only on Linux with dpkg-deb")
        if arguments.from_source:
            check_from_source(arguments.from_source, work)


if __name__ == "__main__":
    main()
