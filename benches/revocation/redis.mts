// A Redis with one replica of its own, for which each revocation waits.

import { spawn } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { bind } from "../../tests/peers/listen.ts";

const PROGRAM = join(import.meta.dirname, "../../.tools/bin/redis-server");

async function start(ready: string, settings: string[]): Promise<number> {
  const [probe, cwd] = [createServer(), mkdtempSync(join(tmpdir(), "leasegate-bench-"))];
  const port = await bind(probe);
  await new Promise((closed) => probe.close(closed));
  const child = spawn(PROGRAM, ["--bind", "127.0.0.1", "--port", `${port}`, "--appendonly", "yes", ...settings], { cwd });
  process.once("exit", () => {
    child.kill("SIGKILL");
    rmSync(cwd, { recursive: true, force: true, maxRetries: 3 });
  });
  return new Promise((resolve) => child.stdout.on("data", (text: Buffer) => text.includes(ready) && resolve(port)));
}

/** Returns the keys of a gateway's config. Without `news`, every notification is lost. */
export async function startRedis(news: boolean): Promise<string> {
  const silent = news ? [] : ["--rename-command", "PUBLISH", ""];
  const port = await start("Ready to accept", ["--repl-diskless-sync-delay", "0", ...silent]);
  await start("sync: Finished with success", ["--replicaof", "127.0.0.1", `${port}`]);
  return `secret = "the secret that every replica has"\nstore = { redis = "redis://127.0.0.1:${port}", wait_for = 1 }`;
}
