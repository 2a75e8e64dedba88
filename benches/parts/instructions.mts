// The instructions of one call, by callgrind, which hardly depend on what else the machine does.

import assert from "node:assert/strict";
import { copyFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../harness/client.mts";
import { alternate, repeat } from "../harness/flow.mts";
import { TEXT } from "../harness/load.mts";
import { options, sized } from "../harness/options.mts";
import { artifact, figure, spread, table } from "../harness/page.mts";
import { need, newFolder, PROXY_CORE, run } from "../harness/program.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { median } from "../harness/statistics.mts";
import { token } from "../servers/issuer.mts";

const CALLS = sized(300, 20);
/** A change to the request path must stay below these, which hold for a release build on x86-64. */
const BOUNDS: Record<string, number> = { "leased read": 219_000, "side effect": 264_500 };

export default async function instructions(): Promise<string> {
  need("valgrind");
  const dumps = join(newFolder(), "callgrind");
  const under = [...PROXY_CORE, "valgrind", "--tool=callgrind", `--callgrind-out-file=${dumps}`];
  // No renewal is among what is counted, and no slow start is taken for a fault.
  const gateway = await startRig(await startFixedServer(), { under, keys: 'lease = { duration = "1h", retry_budget = "30s" }' });
  const client = await Client.open(gateway.url(), token("alice"));
  const control = (order: string) => run(["vgdb", `--pid=${gateway.program.pid}`, order]);
  const calls = async (tool: string): Promise<void> => {
    await repeat(CALLS, 1, () => client.expect(tool, { text: TEXT }, TEXT));
    // For the receipts that are still queued.
    await sleep(200);
  };
  const tools = { "leased read": "echo", "side effect": "save" };
  for (const tool of Object.values(tools)) await calls(tool);
  let dumped = 0;
  const counts = await alternate(sized(3, 1), tools, async (tool) => {
    await control("zero");
    await calls(tool);
    await control("dump");
    const dump = `${dumps}.${++dumped}`;
    copyFileSync(dump, artifact(`callgrind.${tool}`));
    const total = Number(/^summary: (\d+)/m.exec(readFileSync(dump, "utf8"))?.[1]);
    assert(total > 0, "callgrind counted nothing");
    return total / CALLS;
  });
  const rows = Object.entries(counts).map(([name, count]) => {
    const bound = BOUNDS[name] ?? 0;
    const isComparable = process.arch === "x64" && !options.quick;
    assert(!isComparable || median(count) <= bound, `a ${name} takes ${spread(count)} instructions, and its bound is ${figure(bound)}`);
    return [name, figure(median(count)), figure(bound)];
  });
  return table(["Request", "Instructions", "Bound"], rows);
}
