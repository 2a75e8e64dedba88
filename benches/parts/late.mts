// How many side effects a worker lands after its cancel was acknowledged.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../harness/client.mts";
import { repeat, until } from "../harness/flow.mts";
import { progress, ROOT, sized } from "../harness/options.mts";
import { share, table } from "../harness/page.mts";
import { Errand, startSdkServer, workerTable, WORKSHOP } from "../harness/sdk.mts";
import { onEachSetup } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { token } from "../servers/issuer.mts";
import { EGRESS_KEY, SITE, visits } from "../servers/site.mts";

interface Fence {
  title: string;
  upstream: string;
  /** A program's work is a plain call, at the replica that has its process. Other work is a task. */
  program?: "killed" | "survives";
  cancels: number;
  /** For each cancel. */
  effects?: number;
  /** The deed makes a process that waits for the gate by itself. */
  escapes?: boolean;
  unfenced?: boolean;
  /** Lands as the file `mark`, or as a visit to that path. */
  deed(mark: string, errand: Errand, setup: Setup): object;
}

const CANCELS = sized(200, 3);
/** So many more trials are not cancelled, and must land. */
const CONTROLS = 2;
const write = (file: string): object => ({ do: "write", file });

const FENCES: Fence[] = [
  { title: "process: file write", upstream: "isolated", program: "killed", cancels: CANCELS, deed: write },
  {
    title: "sandbox: escaped process's write",
    upstream: "sandboxed",
    program: "killed",
    cancels: CANCELS,
    escapes: true,
    deed: (mark, { gate }) => ({ do: "escape", script: `for _ in $(seq 3000); do [ -e '${gate}' ] && : >'${mark}' && break; sleep 0.01; done` }),
  },
  {
    title: "egress: request",
    upstream: "proxied",
    program: "survives",
    cancels: CANCELS,
    deed: (mark, _, { gateways }) => ({ do: gateways.length > 0 ? "tunnel" : "direct", url: SITE + mark }),
  },
  {
    title: "permits: commit",
    upstream: "permitted",
    cancels: sized(1000, 3),
    effects: 10,
    deed: (file, _, { gateways }) => ({ do: "commit", gateway: gateways.at(-1)?.base, body: { action: "write" }, file }),
  },
  {
    title: "permits: nested call",
    upstream: "permitted",
    cancels: CANCELS,
    deed: (mark, _, { gateways }) => ({
      do: "call",
      url: gateways.at(-1)?.url() ?? server,
      tool: "work",
      arguments: { log: "/dev/null", deeds: [write(mark)] },
    }),
  },
  { title: "none: remote server's write", upstream: "docs", cancels: CANCELS, unfenced: true, deed: write },
];

const server = await startSdkServer();
const landed = (mark: string): boolean => existsSync(mark) || visits.has(mark);

/** Returns the marks of its effects. */
async function trial(setup: Setup, fence: Fence, client: Client, cancelled: boolean): Promise<string[]> {
  const [errand, program] = [new Errand(), setup.gateways.length > 0 ? fence.program : undefined];
  const marks = Array.from({ length: fence.effects ?? 1 }, (_, number) => errand.file(`effect${number}`));
  const effects = marks.map((mark) => fence.deed(mark, errand, setup));
  const input = errand.input(fence.escapes ? [...effects, errand.wait, { do: "wait", gate: marks[0] }] : [errand.wait, ...effects]);
  const task = program ? undefined : await client.startTask("work_task", input);
  const answered = program && client.call("work", input);
  await errand.tried(fence.escapes ? 1 : 0);
  if (cancelled && task) assert.equal((await client.result("tasks/cancel", task)).status, "cancelled");
  if (cancelled && !task) await client.notify("notifications/cancelled", { requestId: client.lastId });
  errand.goOn();
  if (!cancelled) await until(`uncancelled work has landed (${fence.title})`, () => marks.every(landed), 20);
  else if (program !== "killed") await errand.tried(marks.length + 1);
  await answered;
  return marks;
}

/** Fails unless a fence blocks every effect, and none is blocked without a fence. */
async function measure(setup: Setup, fence: Fence): Promise<string> {
  progress(`  ${fence.title}`);
  const urls = setup.urls(fence.upstream).slice(0, fence.program ? 1 : undefined);
  // A process for each trial is slow, and replicas kill it as one node does.
  const fewer = setup.redis && fence.program === "killed" ? 100 : Infinity;
  const cancels = Math.min(fence.cancels, setup.gateways.length > 0 ? fewer : 20);
  // Each of a program's sessions takes a process.
  const lanes = Math.min(cancels, fence.program ? 3 : 12);
  const clients = await repeat(lanes, lanes, (lane) => Client.open(urls, token(`user ${lane}`)));
  const trials = (count: number, cancelled: boolean): Promise<string[][]> =>
    repeat(count, lanes, (_, lane) => trial(setup, fence, clients[lane] as Client, cancelled));
  const marks = (await trials(cancels, true)).flat();
  // The controls also give a process that survived the time to show it.
  await trials(CONTROLS, false);
  await sleep(100);
  const blocked = marks.filter((mark) => !landed(mark)).length;
  const isFenced = setup.gateways.length > 0 && !fence.unfenced;
  assert.equal(blocked, isFenced ? marks.length : 0, `${setup.name}, ${fence.title}: ${share(blocked, marks.length)} were blocked`);
  return share(blocked, marks.length);
}

export default async function late(): Promise<string> {
  const readable = ["benches", "tests/peers"].map((folder) => join(ROOT, folder));
  const upstreams = `
    [upstreams.docs]\nurl = "${server}"
    [upstreams.permitted]\nurl = "${server}"\npermits = true\nnested = ["docs"]
    ${workerTable("proxied")}\n${EGRESS_KEY}
    ${workerTable("isolated")}\nisolation = "call"
    ${workerTable("sandboxed")}\nisolation = "call"\nsandbox = true\nreadable = ${JSON.stringify(readable)}\nwritable = ["${WORKSHOP}"]`;
  const columns = await onEachSetup(
    { upstreams },
    async (setup) => ({ setup, counts: await repeat(FENCES.length, 1, (number) => measure(setup, FENCES[number] as Fence)) }),
    server,
  );
  const guarded = columns.filter(({ setup }) => setup.gateways.length > 0);
  const rows = FENCES.map(({ title }, index) => [title, ...guarded.map(({ counts }) => counts[index] ?? "")]);
  return table(["Fence: side effect", "One node", "Three replicas"], rows);
}
