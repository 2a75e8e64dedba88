"""Stands in for npx, and runs only the versions that tests/peers has pinned and installed."""

import json
import shlex
from pathlib import Path

PEERS = Path(__file__).resolve().parents[1] / "peers"


def script(refusals: Path) -> str:
    """Gives the stand-in. It writes its refusals to a file, as a server's errors are hidden."""
    cases = []
    for name, version in json.loads((PEERS / "package.json").read_text())["dependencies"].items():
        folder = PEERS / "node_modules" / name
        manifest = folder / "package.json"
        installed = json.loads(manifest.read_text()) if manifest.exists() else {}
        if installed.get("version") != version:
            raise ValueError(f"{name}@{version} is not installed; run scripts/setup")
        # Like npx, take a package's only program, or else the one that has the package's name.
        programs = installed.get("bin", {})
        if isinstance(programs, str):
            programs = {name: programs}
        program = next(iter(programs.values())) if len(programs) == 1 else programs.get(folder.name)
        if program:
            path = shlex.quote(str(folder / program))
            cases.append(f'{name}@{version}) shift; exec node {path} "$@" ;;')
    cache = shlex.quote(str(PEERS / "node_modules" / ".compile-cache"))
    refusal = "npx: $1 is not a version that tests/peers/package.json pins"
    return "\n".join(
        [
            "#!/bin/sh",
            f"export NODE_COMPILE_CACHE={cache}",
            '[ "$1" != -y ] || shift',
            'case "$1" in',
            *cases,
            "esac",
            f'echo "{refusal}" >>{shlex.quote(str(refusals))}',
            "exit 127\n",
        ]
    )
