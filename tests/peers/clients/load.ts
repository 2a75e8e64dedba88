// Keeps one client of version 1 of the TypeScript SDK busy for each key, until it is killed.
// Each attempt becomes a line of HISTORY. Its `doc` is unique, so the server's log shows its fate.
//
// Usage: load.ts URL HISTORY KEYS_JSON

import { appendFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ResultSchema } from "@modelcontextprotocol/sdk/types.js";

const [url = "", history = "", keys = "{}"] = process.argv.slice(2);
/** Each user's latest task, which the others try to read. */
const latest = new Map<string, string>();

async function work(user: string, key: string): Promise<never> {
  const client = new Client({ name: "load", version: "1.0.0" });
  const requestInit = { headers: { authorization: `Bearer ${key}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));

  async function attempt(kind: string, doc: string, method: string, params: Record<string, unknown>) {
    const began = Date.now();
    const result = await client.request({ method, params }, ResultSchema, { timeout: 5000 }).catch(() => undefined);
    appendFileSync(history, `${JSON.stringify({ user, kind, doc, began, result })}\n`);
    if (result === undefined) await sleep(20);
    return result;
  }

  for (let round = 0; ; round++) {
    const doc = `${user}/${round}/`;
    await attempt("save", doc, "tools/call", { name: "save", arguments: { doc, text: "new" } });
    const started = await attempt("start", doc, "tools/call", { name: "report", arguments: { doc }, task: {} });
    const task = (started?.task as { taskId: string } | undefined)?.taskId;
    if (task !== undefined) latest.set(user, task);
    for (const [owner, taskId] of [...latest]) {
      await attempt(owner === user ? "result" : "foreign", doc, "tasks/result", { taskId });
    }
  }
}

await Promise.all(Object.entries(JSON.parse(keys) as Record<string, string>).map(([user, key]) => work(user, key)));
