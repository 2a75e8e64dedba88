// How soon running work stops amid faults, and what rechecking many tasks does to everyone else.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../harness/client.mts";
import { startCrowd } from "../harness/crowd.mts";
import { meanwhile, repeat, timed, until } from "../harness/flow.mts";
import type { Gateway } from "../harness/gateway.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, paragraph, table } from "../harness/page.mts";
import { docsTable } from "../harness/rig.mts";
import { oneNode, stop, threeReplicas } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { percentile } from "../harness/statistics.mts";
import { cancelOf, cancels, ENDLESS } from "../servers/endless.mts";
import { engine, ENGINE_KEY } from "../servers/engine.mts";
import { inactive, ISSUER, token } from "../servers/issuer.mts";

const TASKS = Number(process.env.TASKS ?? sized(100_000, 1000));
/** Above the default, so that the run is short. */
const PACE = sized(5000, 200);
const OUTAGE_SECONDS = sized(5, 1);
const LEASE_MS = 2000;

const upstreams = docsTable(ENDLESS);
const brief = { upstreams, keys: `${ENGINE_KEY}\nlease.duration = "${LEASE_MS}ms"` };
let users = 0;

function row(name: string, times: number[]): string[] {
  return [name, figure(times.length), ...[50, 99].map((percent) => `${figure(percentile(times, percent))} ms`)];
}

/** The time from `cause` until a new user's stream is closed and the server has the cancel of their task. */
async function timeToStop({ urls }: Setup, cause: (user: string) => unknown, credential = token): Promise<number> {
  const user = `user${users++}`;
  const client = await Client.open(urls()[0] ?? "", credential(user));
  const ends = [(await client.listen()).closed, cancelOf(user)];
  await client.startTask("report", { doc: user });
  const began = performance.now();
  await cause(user);
  const time = Math.max(...(await Promise.all(ends))) - began;
  assert.equal((await client.call("save", { text: "" })).status, 401, "a request passed after a revocation");
  return time;
}

async function byIntrospection(): Promise<string[]> {
  const issuer = `introspection = { client_id = "gate", client_secret = "secret", url = "${ISSUER}/introspect" }`;
  const [setup, count] = [await oneNode({ ...brief, issuer }), sized(100, 5)];
  const times = await repeat(count, count, async (number) => {
    await sleep(number * 10);
    return timeToStop(setup, (user) => inactive.add(user), (user) => user);
  });
  await stop(setup);
  return row("introspection says inactive (2 s lease)", times);
}

async function amidFaults(): Promise<string[][]> {
  const setup = await threeReplicas(brief, { news: false });
  const lost = await repeat(sized(20, 2), 1, () => timeToStop(setup, setup.revoke));
  const orphans = await repeat(2, 2, async (number) => {
    const [gateway, user] = [setup.gateways[number] as Gateway, `orphan ${number}`];
    await (await Client.open(gateway.url(), token(user))).startTask("report", { doc: user });
    await gateway.program.stop();
    engine.denied.add(user);
    return timed(() => cancelOf(user));
  });
  await stop(setup);
  return [
    row("event, Redis's notification lost", lost),
    row("engine denies, task's replica killed", orphans),
  ];
}

/** The times of one caller's side effects, until `wait` returns. */
async function bystander(setup: Setup, wait: () => Promise<unknown>): Promise<number[]> {
  const [client, times] = [await Client.open(setup.urls(), token("bystander")), [] as number[]];
  const end = meanwhile(10, async () => times.push(await timed(() => client.expect("save", { text: "saved" }, "saved"))));
  await wait();
  await end();
  return times;
}

function busiestSecond(times: number[]): number {
  let [first, most] = [0, 0];
  for (const [last, time] of times.entries()) {
    while ((times[first] ?? time) <= time - 1000) first++;
    most = Math.max(most, last - first + 1);
  }
  return most;
}

export default async function watchdog(): Promise<string> {
  progress("introspection, a lost notification and killed replicas");
  const rows = [await byIntrospection(), ...(await amidFaults())];

  // With a lease this long, every recheck below is the reload's.
  const setup = await oneNode({ upstreams, keys: `${ENGINE_KEY}\nlease = { duration = "1h", rechecks_per_second = ${PACE} }` });
  const gateway = setup.gateways[0] as Gateway;
  const count = (await startCrowd(gateway, TASKS)).flatMap(({ tasks }) => tasks).length;
  const calm = await bystander(setup, () => sleep(2000));

  progress("a reload, with events, an outage of the engine and its recovery");
  const [rechecked, times] = [new Set<string>(), [] as number[]];
  const tally = (): number => {
    for (const { at, body } of engine.asked.splice(0)) {
      const doc = /"owner \d+ \d+"/.exec(body)?.[0];
      if (!doc || engine.down) continue;
      times.push(at);
      rechecked.add(doc);
    }
    return rechecked.size;
  };
  engine.asked.length = 0;
  gateway.editPolicy();
  await until("the rechecks begin", tally);
  const began = performance.now();
  const events = [];
  while (events.length < sized(1000, 10) && tally() < count / 2) events.push(await timeToStop(setup, setup.revoke));
  rows.push(row("event during a policy reload", events));
  tally();
  engine.down = true;
  await sleep(OUTAGE_SECONDS * 1000);
  tally();
  [engine.down, times.length] = [false, 0];
  const busy = await bystander(setup, () => until("every task was rechecked", () => tally() === count, 600));
  const seconds = (performance.now() - began) / 1000;

  progress(`after its recovery, the engine got at most ${figure(busiestSecond(times))} rechecks in a second`);
  assert.equal([...cancels.keys()].filter((doc) => doc.startsWith("owner")).length, 0, "permitted tasks were cancelled");
  assert.equal([...cancels.values()].filter((sent) => sent > 1).length, 0, "cancels were sent twice");
  const reload = paragraph(
    `That reload rechecked ${figure(count)} tasks in ${figure(seconds)} s, with \`rechecks_per_second = ${PACE}\` and a ${OUTAGE_SECONDS} s engine outage.`,
    "No task was cancelled wrongly or twice.",
    `Another user's side effects took ${figure(percentile(busy, 99))} ms (p99), against ${figure(percentile(calm, 99))} ms at rest.`,
  );
  return `${table(["Cause", "Trials", "Median", "p99"], rows)}\n\n${reload}`;
}
