"""A shell on a pseudo-terminal, since commands print other things to a pipe than to a reader."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

# Only a command that hangs takes this many seconds, however busy the machine is.
PATIENCE = 300
# Each block arrives on a pipe of its own, so that no command can take it for its input.
SHELL = r"""
trap : INT
while IFS= read -r -d '' -u "$1" block; do
  eval "$block"
  printf '\0%s %s\0' "$?" "$PWD"
done
"""
FINISHED = re.compile(rb"\0(\d+) ([^\0]*)\0")
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Terminal:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self.folder = folder
        self.received = b""
        self.screen, tty = os.openpty()
        blocks, self.keyboard = os.pipe()
        self.shell = subprocess.Popen(
            ["bash", "-c", SHELL, "bash", str(blocks)],
            cwd=folder,
            env=env,
            stdin=tty,
            stdout=tty,
            stderr=tty,
            pass_fds=[blocks],
            start_new_session=True,
        )
        os.close(tty)
        os.close(blocks)

    def paste(self, commands: str) -> None:
        os.write(self.keyboard, commands.encode() + b"\0")

    def text(self) -> str:
        """Gives what the last block has left on the screen, without colours or progress lines."""
        text = ESCAPE.sub("", self.received.partition(b"\0")[0].decode(errors="replace"))
        return "\n".join(line.rpartition("\r")[2].rstrip() for line in text.split("\r\n"))

    def finished(self) -> bool:
        return FINISHED.search(self.received) is not None

    def wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if not self.read(deadline):
                raise ChildProcessError(f"the shell has exited, after printing:\n{self.text()}")

    def finish(self) -> tuple[int, str]:
        """Waits for the end of the block, and gives its exit status and its output."""
        self.wait(self.finished)
        end = FINISHED.search(self.received)
        assert end
        output = self.text()
        self.folder = Path(os.fsdecode(end[2]))
        self.received = self.received[end.end() :]
        return int(end[1]), output

    def read(self, deadline: float) -> bool:
        """Gives False once no process has the terminal open."""
        if not select.select([self.screen], [], [], max(0, deadline - time.monotonic()))[0]:
            raise TimeoutError(f"a command has not ended, after printing:\n{self.text()}")
        try:
            data = os.read(self.screen, 65536)
        except OSError:
            # This is how Linux reports the end of a terminal.
            return False
        self.received += data
        return bool(data)

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, number)

    def close(self) -> None:
        # A gateway that is asked to stop also ends its servers, which are in other groups.
        os.close(self.keyboard)
        self.send(signal.SIGTERM)
        deadline = time.monotonic() + PATIENCE
        try:
            while self.read(deadline):
                pass
        finally:
            self.send(signal.SIGKILL)
            self.shell.wait()
            os.close(self.screen)
