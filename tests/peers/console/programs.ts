// Finds, starts and ends the programs that a scene needs.

import { spawn } from "node:child_process";
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

const START_MS = 60_000;

/** The program that `variable` names, or else the first of `names` on PATH. */
export function findProgram(variable: string, ...names: string[]): string {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const found = process.env[variable] || names.flatMap((name) => folders.map((folder) => join(folder, name))).find(existsSync);
  if (!found) throw new Error(`${names[0]} is not on PATH; install it, or set ${variable} to the program`);
  return found;
}

export class Program {
  /** What `ready` matched in its output. */
  readonly ready: Promise<RegExpExecArray>;
  log = "";
  readonly #child: ChildProcess;

  constructor([program = "", ...args]: string[], cwd: string, ready: RegExp) {
    const child = (this.#child = spawn(program, args, { cwd, stdio: ["ignore", "pipe", "pipe"] }));
    child.stderr.on("data", (chunk) => (this.log += chunk));
    this.ready = new Promise((resolve, reject) => {
      let output = "";
      child.stdout.on("data", (chunk) => {
        const match = ready.exec((output += chunk));
        if (match) resolve(match);
      });
      const fail = () => reject(new Error(`${program} did not start: ${output}`));
      child.on("error", reject).on("close", fail);
      setTimeout(fail, START_MS).unref();
    });
  }

  freeze(): void {
    this.#child.kill("SIGSTOP");
  }

  thaw(): void {
    this.#child.kill("SIGCONT");
  }

  async kill(): Promise<void> {
    if (this.#child.pid === undefined || this.#child.exitCode !== null || this.#child.signalCode !== null) return;
    this.#child.kill("SIGKILL");
    await once(this.#child, "exit");
  }
}
