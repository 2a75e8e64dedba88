// Runs the official conformance suite's server scenarios and prints one sorted row for each check.
//
// Usage: conformance.ts URL REVISION [TOKEN]
// Failed checks are rows like any other. The exit status is 1 only if the suite left no results.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readdir, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

import { withToken } from "./shim.ts";

const SUITE = fileURLToPath(import.meta.resolve("@modelcontextprotocol/conformance/dist/index.js"));

interface Row {
  scenario: string;
  id: string;
  status: string;
  error: string | null;
}

async function runSuite(url: URL, revision: string): Promise<Row[]> {
  const output = await mkdtemp(join(tmpdir(), "conformance-"));
  try {
    const options = ["--url", url.href, "--requirements", revision, "--output-dir", output];
    const args = ["--import", import.meta.resolve("./patience.ts"), SUITE, "server", ...options];
    const suite = spawn(process.execPath, args, { stdio: ["ignore", "ignore", "pipe"] });
    const [complaints] = await Promise.all([text(suite.stderr), once(suite, "close")]);
    const rows = await Promise.all((await readdir(output)).map((folder) => readRows(output, folder)));
    if (rows.length === 0) throw new Error(`the suite left no results: ${complaints}`);
    return rows.flat();
  } finally {
    await rm(output, { recursive: true, force: true });
  }
}

async function readRows(output: string, folder: string): Promise<Row[]> {
  const scenario = folder.replace(/^server-|-\d{4}-\d\d-\d\dT.*$/g, "");
  const json = await readFile(join(output, folder, "checks.json"), "utf8").catch(() => undefined);
  // A scenario that throws leaves an empty folder, and must not look like one with no failures.
  if (json === undefined) return [{ scenario, id: scenario, status: "FAILURE", error: "the scenario left no results" }];
  const checks = JSON.parse(json) as { id: string; status: string; errorMessage?: string }[];
  return checks.map(({ id, status, errorMessage }) => ({ scenario, id, status, error: errorMessage ?? null }));
}

function compare(a: Row, b: Row): number {
  const [left, right] = [Object.values(a).join("\0"), Object.values(b).join("\0")];
  return Number(left > right) - Number(left < right);
}

const [url, revision, token] = process.argv.slice(2);
if (url === undefined || revision === undefined) {
  console.error(`usage: ${process.argv[1]} URL REVISION [TOKEN]`);
  process.exit(2);
}
const rows = await runSuite(token === undefined ? new URL(url) : await withToken(new URL(url), token), revision);
// The shim would keep this process alive.
process.stdout.write(`${JSON.stringify(rows.sort(compare))}\n`, () => process.exit(0));
