// The time from a revocation until each boundary is closed.

import assert from "node:assert/strict";
import { openSync } from "node:fs";
import { Socket } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, textOf } from "../harness/client.mts";
import { repeat, until } from "../harness/flow.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, table } from "../harness/page.mts";
import { newFolder, run } from "../harness/program.mts";
import { docsTable } from "../harness/rig.mts";
import { Errand, startSdkServer, workerTable } from "../harness/sdk.mts";
import { onEachSetup } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { median, percentile } from "../harness/statistics.mts";
import { engine, ENGINE_KEY } from "../servers/engine.mts";
import { token } from "../servers/issuer.mts";
import { EGRESS_KEY, SITE, visits } from "../servers/site.mts";

const LEASE_MS = 2000;
/** What is still open by then counts as never closed. */
const PATIENCE_MS = LEASE_MS + 1500;
/** A tunnel takes a process, which is slow to start. */
const TUNNEL_EVERY = 10;
/** The polls of many more saturate the server, and cancels then wait in its accept queue. */
const DENIALS_AT_ONCE = 10;
const BOUNDARIES = ["requests", "streams", "cancels", "tunnels"] as const;

type Times = Partial<Record<(typeof BOUNDARIES)[number], number>>;

const awaitedCancels = new Map<string | undefined, (at: number) => void>();
let users = 0;

/** Returns a pipe for the server's record of what it receives, which tells when a session's task is cancelled. */
async function watchCancels(): Promise<string> {
  const pipe = join(newFolder(), "received");
  await run(["mkfifo", pipe]);
  const sessions = new Map<string, string | undefined>();
  createInterface(new Socket({ fd: openSync(pipe, "r+"), writable: false })).on("line", (line) => {
    const { headers, message } = JSON.parse(line) as {
      headers: { "mcp-session-id": string };
      message: { method: string; params?: { name?: string; arguments?: { doc?: string } } };
    };
    if (message.params?.name === "report") sessions.set(headers["mcp-session-id"], message.params.arguments?.doc);
    if (message.method === "tasks/cancel") awaitedCancels.get(sessions.get(headers["mcp-session-id"]))?.(performance.now());
  });
  return pipe;
}

async function openTunnel(setup: Setup, credential: string, errand: Errand): Promise<{ closed: Promise<number> }> {
  const [client, path] = [await Client.open(setup.urls("program")[0] ?? "", credential), errand.file("tunnel")];
  const deed = { do: setup.gateways.length > 0 ? "tunnel" : "direct", url: SITE + path };
  void client.call("work", errand.input([deed, errand.wait])).catch(() => undefined);
  await until("a tunnel is open", () => visits.has(path));
  return { closed: new Promise((resolve) => visits.get(path)?.on("close", () => resolve(performance.now()))) };
}

async function trial(setup: Setup, withTunnel: boolean, pollMs: number, cause: (user: string) => unknown): Promise<Times> {
  const [user, errand] = [`user ${users++}`, new Errand()];
  const credential = token(user);
  const tunnel = withTunnel ? await openTunnel(setup, credential, errand) : undefined;
  const client = await Client.open(setup.urls()[0] ?? "", credential);
  const { stream, closed } = await client.listen();
  const cancels = new Promise<number>((resolve) => awaitedCancels.set(user, resolve));
  await client.startTask("report", { doc: user, gate: errand.gate });
  await client.expect("echo", { text: "open" }, "open");

  const began = performance.now();
  const caused = cause(user);
  // A leased read, since a side effect would make a replica catch up.
  const refusal = async (): Promise<number> => {
    while (performance.now() < began + PATIENCE_MS) {
      const answer = await client.call("echo", { text: "open" });
      if (textOf(answer) === undefined) {
        assert([401, 403].includes(answer.status) || /"verdict":"(deny|cancel|quarantine)"/.test(answer.body), answer.body);
        return performance.now();
      }
      await sleep(pollMs);
    }
    return Infinity;
  };
  const ends = { requests: refusal(), streams: closed, cancels, tunnels: tunnel?.closed };
  const [never, times] = [sleep(PATIENCE_MS, Infinity), {} as Times];
  for (const boundary of BOUNDARIES) {
    const end = ends[boundary];
    if (end) times[boundary] = (await Promise.race([end, never])) - began;
    assert((times[boundary] ?? 1) > 0, `${boundary} ended before the revocation`);
  }
  await caused;
  stream.destroy();
  errand.goOn();
  return times;
}

/** A baseline gets no row: it is the control, which must leave all running work alone. */
function rowsOf(setup: Setup, cause: string, trials: Times[]): string[][] {
  const isBaseline = setup.gateways.length === 0;
  for (const boundary of BOUNDARIES) {
    if (isBaseline && boundary === "requests") continue;
    const times = trials.flatMap((own) => own[boundary] ?? []);
    const open = times.filter((time) => time === Infinity).length;
    assert.equal(open, isBaseline ? times.length : 0, `${setup.name}, ${cause}: ${open} of ${times.length} ${boundary} stayed open`);
    if (!isBaseline) progress(`  ${cause}, ${boundary}: median ${figure(median(times))} ms, p99 ${figure(percentile(times, 99))} ms`);
  }
  if (isBaseline) return [];
  const all = trials.map((times) => Math.max(...Object.values(times)));
  return [[cause, setup.name, figure(trials.length), ...[50, 99].map((percent) => `${figure(percentile(all, percent))} ms`)]];
}

export default async function revocation(): Promise<string> {
  const server = await startSdkServer({ RECEIVED: await watchCancels() });
  const settings = {
    keys: `${ENGINE_KEY}\nlease.duration = "${LEASE_MS}ms"`,
    upstreams: `${docsTable(server)}\n${workerTable("program")}\n${EGRESS_KEY}`,
  };
  const measure = async (setup: Setup): Promise<[string[][], string[][]]> => {
    const trials = (count: number, lanes: number, pollMs: number, cause: (user: string) => unknown): Promise<Times[]> =>
      repeat(count, lanes, async (number) => {
        if (number < lanes) await sleep(number * 20);
        return trial(setup, number % TUNNEL_EVERY === 0, pollMs, cause);
      });
    const rows = (events: Times[], denials: Times[]): [string[][], string[][]] => [
      rowsOf(setup, "security event", events),
      rowsOf(setup, "engine denies", denials),
    ];
    const deny = (user: string): unknown => engine.denied.add(user);
    // Nothing is timed finely in a baseline, so all of it runs at once.
    if (setup.gateways.length === 0) return rows(...(await Promise.all([trials(10, 10, 50, setup.revoke), trials(10, 10, 50, deny)])));
    return rows(await trials(sized(200, 10), 1, 1, setup.revoke), await trials(sized(50, 5), DENIALS_AT_ONCE, 100, deny));
  };
  const rows = await onEachSetup(settings, measure, server);
  const head = ["Cause", "Setup", "Trials", "Median", "p99"];
  return table(head, [...rows.flatMap(([events]) => events), ...rows.flatMap(([, denials]) => denials)]);
}
