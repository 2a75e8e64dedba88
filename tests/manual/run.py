#!/usr/bin/env python3
"""Follows pages of the manual as a reader would, and fails where the output is not the page's.

Each `sh` block is pasted into bash, in a fresh home folder. It must print the `text` block that
directly follows it. If there is none, it must print nothing and succeed. Blocks in other
languages are illustrations.

A block that is just `leasegate serve` keeps its terminal, and the page goes on in a new one. Its
`text` block is all that the gateway prints, except lines that begin with a time. The gateway is
stopped where the page says "Ctrl-C".

Ids, keys, hashes, times, leasegate's version, the count and line numbers of receipts, and the width
of white space may differ. Free ports stand in for 8700 and 8701, and the home folder for /home/you.
`npx` downloads nothing: it runs the pinned packages of tests/peers, with the `node` on PATH.
"""

import argparse
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from difflib import unified_diff
from pathlib import Path

import npx
from page import VARIABLE, Step, comparable, steps, with_outputs
from terminal import Terminal

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGES = [
    DOCS / "start/tutorial.md",
    DOCS / "guides/third-party-server.md",
    DOCS / "guides/tenants.md",
    DOCS / "guides/auditing.md",
]
LISTEN = "127.0.0.1:8700"
ADMIN = "127.0.0.1:8701"
LOG_LINE = re.compile("^" + VARIABLE["<time>"] + r".*\n", re.MULTILINE)


class Reader:
    """Someone who has only the binary, with a home folder and terminals of their own."""

    def __init__(self, binary: Path, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="manual-"))).resolve()
        self.home, programs, self.refusals = root / "home", root / "bin", root / "refusals"
        self.home.mkdir()
        programs.mkdir()
        (programs / "leasegate").symlink_to(binary)
        (programs / "npx").write_text(npx.script(self.refusals))
        (programs / "npx").chmod(0o755)
        self.env = {"HOME": str(self.home), "PATH": f"{programs}:{os.environ['PATH']}"}
        self.real = {LISTEN: self.reserve(), ADMIN: self.reserve(), "/home/you": str(self.home)}
        self.terminal = self.open_terminal()
        self.gateway: tuple[Step, Terminal] | None = None

    def reserve(self) -> str:
        # A socket that is bound but does not listen keeps its port from everyone but the gateway,
        # which asks for that port by number.
        holder = self.cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def open_terminal(self) -> Terminal:
        terminal = Terminal(self.home, self.env)
        self.cleanup.callback(terminal.close)
        return terminal

    def follow(self, page: list[Step]) -> Iterator[tuple[Step, str]]:
        """Gives each step with what it printed. The gateway's step comes when it has stopped."""
        for step in page:
            if step.interrupts:
                yield self.stop()
            if step.commands.strip() == "leasegate serve":
                self.serve(step)
            else:
                yield step, self.run(step)
        if self.gateway:
            yield self.stop()

    def run(self, step: Step) -> str:
        commands = step.commands
        for shown, real in self.real.items():
            commands = commands.replace(shown, real)
        self.terminal.paste(commands)
        status, output = self.terminal.finish()
        if self.refusals.exists():
            raise ValueError(f"line {step.line}: {self.refusals.read_text().splitlines()[0]}")
        if status and not step.shown:
            raise ValueError(f"line {step.line}: the commands failed with {status}:\n{output}")
        return self.as_shown(output)

    def serve(self, step: Step) -> None:
        terminal = self.terminal
        config = terminal.folder / "leasegate.toml"
        rest = config.read_text().replace(f'listen = "{LISTEN}"\n', "")
        ports = f'listen = "{self.real[LISTEN]}"\nadmin.listen = "{self.real[ADMIN]}"\n'
        config.write_text(ports + rest)
        terminal.paste(step.commands)
        terminal.wait(lambda: self.real[LISTEN] in terminal.text() or terminal.finished())
        if terminal.finished():
            raise ValueError(f"line {step.line}: the gateway did not start:\n{terminal.text()}")
        self.gateway = step, terminal
        self.terminal = self.open_terminal()

    def stop(self) -> tuple[Step, str]:
        if not self.gateway:
            raise ValueError("the page says Ctrl-C, but no gateway is running")
        (step, terminal), self.gateway = self.gateway, None
        terminal.send(signal.SIGINT)
        status, output = terminal.finish()
        if status:
            raise ValueError(f"line {step.line}: the gateway exited with {status}:\n{output}")
        return step, self.as_shown(LOG_LINE.sub("", output))

    def as_shown(self, output: str) -> str:
        for shown, real in self.real.items():
            output = output.replace(real, shown)
        return output


def check(binary: Path, path: Path, update: bool) -> bool:
    text = path.read_text()
    page = steps(text)
    outputs = []
    same = True
    with ExitStack() as cleanup:
        for step, output in Reader(binary, cleanup).follow(page):
            outputs.append((step, output))
            shown, printed = comparable(step.shown), comparable(output)
            same &= shown == printed
            for line in unified_diff(shown, printed, f"{path}:{step.line}", "printed", lineterm=""):
                print(line)
    if same:
        print(f"{path}: all {len(page)} steps match")
    elif update:
        # Every block is rewritten, so that the page's ids come from one run.
        path.write_text(with_outputs(text, outputs))
        print(f"{path}: updated; check that its text still fits the output")
    else:
        print(f"{path}: FAILED; if the new output is right, run this again with --update")
    return same or update


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--update", action="store_true", help="rewrite the pages that differ")
    parser.add_argument("binary", type=Path, help="the leasegate to run")
    parser.add_argument("pages", type=Path, nargs="*", default=PAGES, help="default: all four")
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file")
    # These signals would otherwise end the run without stopping what it started.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    passed = True
    for path in arguments.pages:
        try:
            passed &= check(arguments.binary.resolve(), path, arguments.update)
        except (OSError, ValueError) as error:
            print(f"{path}: FAILED: {error}")
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
