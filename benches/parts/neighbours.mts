// A quiet tenant beside each kind of loud one, at the usual size and at ten times that.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../harness/client.mts";
import { meanwhile, timed } from "../harness/flow.mts";
import { Gateway } from "../harness/gateway.mts";
import { statusOf } from "../harness/http.mts";
import { TEXT } from "../harness/load.mts";
import type { Flood, Plan } from "../harness/loud.mts";
import { options, progress, ROOT, sized } from "../harness/options.mts";
import { figure, table } from "../harness/page.mts";
import { newFolder, Program } from "../harness/program.mts";
import { docsTable } from "../harness/rig.mts";
import { percentile } from "../harness/statistics.mts";
import { token } from "../servers/issuer.mts";

const MIB = 2 ** 20;
const BUDGET_MIB = 512;
const SECONDS = sized(12, 2);
/** The loud tenant and its server stand for other machines, so they get only what CPU is left. */
const ELSEWHERE = ["nice", "-n", "19"];
const QUIET = { tenant: "quiet" };

interface Kind extends Flood {
  callers?: number;
  tools?: number;
}

const documents = (count: number): object => ({ docs: Array.from({ length: count }, (_, number) => `#/${number}`) });

/** `n` is 1 or 10. */
const KINDS: Record<string, (n: number) => Kind> = {
  "32 lists of 500 tools at once": (n) => ({ lanes: 32, tools: 500 * n }),
  "32 calls on 1,000 resources each": (n) => ({ lanes: 32, tool: "many", call: documents(1000 * n - 1) }),
  "40 requests of 16 MB": (n) => ({ lanes: 40 * n, callers: 4, call: { bytes: 0 }, padding: { bytes: 16e6 } }),
  "40 requests of 16 MB of tiny values": (n) => ({ lanes: 40 * n, callers: 4, call: { bytes: 0 }, padding: { bytes: 16e6, isTiny: true } }),
  "100 requests of 16 MB that get no answer": (n) => ({ lanes: 100 * n, callers: 100, call: { hang: true }, padding: { bytes: 16e6 } }),
  "100 callers fetch 50 MiB": (n) => ({ lanes: 100 * n, callers: 100 * n, call: { bytes: 50 * MIB } }),
  "the same, as events": (n) => ({ lanes: 100 * n, callers: 100 * n, call: { bytes: 50 * MIB, shape: "event" } }),
  "40 answers of 50 MiB, left unread": (n) => ({ lanes: 40 * n, callers: n, call: { bytes: 50 * MIB }, leavesUnread: true }),
  "4 answers of 60 MB of text, with a secret": (n) => ({ lanes: 4 * n, callers: 4, call: { bytes: 60e6, shape: "secret" } }),
  "4 answers of 60 MB of zeros, with a secret": (n) => ({ lanes: 4 * n, callers: 4, call: { bytes: 60e6, shape: "zeros" } }),
};

/** The p99 of a small call and of a health check, the slowest cancel and the slowest revocation, in milliseconds. */
async function quietTimes(gateway: Gateway, client: Client): Promise<number[]> {
  const [calls, probes, stops] = [[], [], []] as [number[], number[], number[]];
  const stop = async (number: number): Promise<number> => {
    const worker = await Client.open(gateway.url(), token(`worker ${number}`, undefined, QUIET));
    const call = worker.call("echo", { hang: true });
    await sleep(100);
    const cancel = (): Promise<void> => worker.notify("notifications/cancelled", { requestId: worker.lastId });
    const revoke = (): Promise<string> => gateway.admin("revocations", { principal: `worker ${number}` });
    return timed(async () => assert.equal((await Promise.all([call, number % 2 ? cancel() : revoke()]))[0].result, undefined));
  };
  const ends = [
    meanwhile(5, async () => calls.push(await timed(() => client.expect("echo", { text: TEXT }, TEXT)))),
    meanwhile(20, async () => probes.push(await timed(async () => assert.equal(await statusOf(`${gateway.base}/healthz`), 200)))),
    meanwhile(150, async (number) => stops.push(await stop(number))),
  ];
  await sleep(SECONDS * 1000);
  await Promise.all(ends.map((end) => end()));
  return [percentile(calls, 99), percentile(probes, 99), ...[1, 0].map((kind) => Math.max(...stops.filter((_, number) => number % 2 === kind)))];
}

async function beside(quietServer: string, kind?: Kind): Promise<{ times: number[]; peak: number; done: number }> {
  const server = new Program([process.execPath, join(ROOT, "benches/servers/bulky.mts"), `${kind?.tools ?? 2}`], { under: ELSEWHERE });
  const upstreams = `${docsTable(quietServer)}
    [upstreams.loud]
    url = "http://127.0.0.1:${await server.says(/listening (\d+)\n/)}/mcp"
    tools."*" = { effect = "read" }
    tools.many = { effect = "read", resources = [{ class = "document", at = "/docs/*" }] }`;
  // The budget is half of this cap, as in a container of 1 GiB.
  const gateway = await Gateway.start({ upstreams, issuer: 'claims.tenant = "tenant"', under: ["prlimit", `--data=${2 * BUDGET_MIB * MIB}`] });
  const client = await Client.open(gateway.url(), token("alice", undefined, QUIET));
  await client.expect("echo", { text: TEXT }, TEXT);
  const groups = Array.from({ length: 200 }, (_, number) => `group ${number}`);
  const tokens = Array.from({ length: kind?.callers ?? 1 }, (_, number) => token(`loud ${number}`, undefined, { tenant: "loud", groups }));
  const [file, plan] = [join(newFolder(), "plan.json"), { lanes: 0, ...kind, url: gateway.url("loud"), tokens } satisfies Plan];
  writeFileSync(file, JSON.stringify(plan));
  const loud = new Program([process.execPath, join(ROOT, "benches/harness/loud.mts"), file], { under: ELSEWHERE });
  await loud.says(/(counts)/);
  const times = await quietTimes(gateway, client);
  const { done, failed } = JSON.parse(loud.output.match(/(?<=counts )\{.*\}/g)?.at(-1) ?? "") as { done: number; failed: number };
  const peak = gateway.program.residentMiB("VmHWM");
  await Promise.all([loud, gateway.program, server].map((program) => program.stop()));
  progress(`${times.map(figure).join(", ")} ms, ${figure(peak)} MiB, ${done} done`);
  assert.equal(failed, 0, /first failure.*/.exec(loud.output)?.[0]);
  return { times, peak, done };
}

export default async function neighbours(): Promise<string> {
  const quietServer = `${await Program.node("benches/servers/fixed.mts", [], {})}/mcp`;
  const alone = await beside(quietServer);
  const rows = [["none", ...alone.times.map(figure), "", figure(alone.peak)]];
  const misses = [];
  for (const [name, kind] of Object.entries(KINDS).filter(([name]) => name.includes(process.env.KIND ?? ""))) {
    progress(name);
    const both = [await beside(quietServer, kind(1)), await beside(quietServer, kind(10))];
    const cell = (of: (run: (typeof both)[number]) => number): string => both.map((run) => figure(of(run))).join(" / ");
    rows.push([name, ...[0, 1, 2, 3].map((index) => cell(({ times }) => times[index] ?? NaN)), cell(({ done }) => done / SECONDS), cell(({ peak }) => peak)]);
    const slowest = Math.max(20, 5 * (alone.times[0] ?? NaN));
    if (both.some(({ times, peak }) => peak > BUDGET_MIB + 128 || (times[0] ?? NaN) > slowest)) misses.push(name);
  }
  const head = ["Loud tenant", "Small call, p99 ms", "Health check, p99 ms", "Slowest cancel, ms", "Slowest revocation, ms", "Loud requests done a second", "Peak memory, MiB"];
  assert(options.quick || misses.length === 0, `past the bound on time or memory: ${misses.join("; ")}\n${table(head, rows)}`);
  return table(head, rows);
}
