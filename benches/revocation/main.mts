// Measures how soon running work stops, and what rechecking many tasks does to everyone else.
//
// Usage: main.mts LEASEGATE_BINARY
// TASKS is the number of tasks that run meanwhile, 100,000 by default.

import { once } from "node:events";
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Gateway } from "./gateway.mts";
import { startRedis } from "./redis.mts";
import { World } from "./world.mts";

const TASKS = Number(process.env.TASKS ?? 100_000);
const TASKS_EACH = 10;
const EVENTS = 1000;
const CHANGES = 200;
const LEASE_MS = 2000;
const OUTAGE_MS = 30_000;
const AT_ONCE = 32;

// Each program that it starts is ended at its exit.
process.setMaxListeners(0);
const binary = resolve(process.argv[2] ?? "");
setTimeout(() => {
  throw new Error("the benchmark did not end within 15 minutes");
}, 900_000).unref();

function row(name: string, times: number[]): string {
  const sorted = times.toSorted((a, b) => a - b);
  const cells = [0.5, 0.99, 1].map((share) => `${sorted[Math.ceil(share * sorted.length) - 1]?.toFixed(1)} ms`);
  return `| ${name} | ${times.length} | ${cells.join(" | ")} |`;
}

function progress(step: string): void {
  console.error(step);
}

/** Opens a stream and starts a task. `stopped` gives the moment when both are over. */
async function startWork(world: World, gateway: Gateway, token: string, user: string): Promise<{ stopped: Promise<number> }> {
  const cancelled = once(world.cancels, user).then(() => performance.now());
  const { closed } = await gateway.listen(token);
  await gateway.startTask(token, user);
  return { stopped: Promise.all([closed, cancelled]).then((times) => Math.max(...times)) };
}

/** The work runs at `gateway`, and the events go to `receiver`. */
async function signals(world: World, gateway: Gateway, name: string, receiver = gateway, count = EVENTS): Promise<string> {
  const times = [];
  for (let number = 0; number < count; number++) {
    const user = `${name} ${number}`;
    const [token, event] = [world.token(user), world.sessionRevoked(user)];
    const { stopped } = await startWork(world, gateway, token, user);
    const sent = performance.now();
    await receiver.push(event);
    // At another replica, a side effect would make it catch up.
    if (receiver !== gateway) await stopped;
    if (!(await gateway.call(token, "save", user)).includes("revoked")) throw new Error("a request passed after the 202");
    times.push((await stopped) - sent);
  }
  return row(name, times);
}

/** Each change comes just after its leases began, which is the worst moment. */
async function silentChanges(world: World, gateway: Gateway, name: string, changed: Set<string>): Promise<string> {
  const change = async (number: number): Promise<number> => {
    await sleep((number * LEASE_MS) / CHANGES);
    const user = `${name.replaceAll(/\W/g, "")}${number}`;
    const { stopped } = await startWork(world, gateway, user, user);
    const at = performance.now();
    changed.add(user);
    return (await stopped) - at;
  };
  return row(name, await Promise.all(Array.from({ length: CHANGES }, (_, number) => change(number))));
}

async function acrossReplicas(world: World): Promise<string[]> {
  const [rows, times] = [[] as string[], [] as number[]];
  const replica = (store: string): Promise<Gateway> => Gateway.start(binary, world, `${LEASE_MS}ms`, store);
  for (const news of [true, false]) {
    const store = await startRedis(news);
    const [one, two, three] = await Promise.all([replica(store), replica(store), replica(store)]);
    const name = news ? "an event at another of three replicas" : "the same, with the notification lost";
    rows.push(await signals(world, one, name, two, news ? EVENTS : 50));
    for (const dying of [one, two]) {
      const user = `orphan ${times.length}`;
      await dying.startTask(world.token(user), user);
      dying.stop();
      const died = performance.now();
      world.denied.add(user);
      await once(world.cancels, user);
      times.push(performance.now() - died);
    }
    three.stop();
  }
  return [...rows, row("a replica is killed, and the engine denies its task", times)];
}

/** The times of one caller's side effects, until `done`. */
async function sideEffects(world: World, gateway: Gateway, done: () => boolean): Promise<number[]> {
  const [token, times] = [world.token("bystander"), [] as number[]];
  while (!done()) {
    const sent = performance.now();
    if (!(await gateway.call(token, "save", "notes")).includes("saved")) throw new Error("a rightful call was refused");
    times.push(performance.now() - sent);
    await sleep(10);
  }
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

const world = await World.start();
const rows = [];

progress("changes that no event announces");
const brief = await Gateway.start(binary, world, `${LEASE_MS}ms`);
rows.push(await silentChanges(world, brief, "the engine denies; lease 2 s", world.denied));
rows.push(await silentChanges(world, brief, "introspection says inactive; lease 2 s", world.inactive));
brief.stop();

progress("replicas");
rows.push(...(await acrossReplicas(world)));

progress("events");
// With a lease this long, every recheck below is the reload's.
const gateway = await Gateway.start(binary, world, "1h");
rows.push(await signals(world, gateway, "an event"));

progress(`starting ${TASKS} tasks`);
let owners = 0;
const startOwners = async (): Promise<void> => {
  while (owners * TASKS_EACH < TASKS) {
    const owner = `owner ${owners++}`;
    const token = world.token(owner);
    for (let number = 0; number < TASKS_EACH; number++) await gateway.startTask(token, `${owner} ${number}`);
  }
};
await Promise.all(Array.from({ length: AT_ONCE }, startOwners));
const calm = performance.now() + 10_000;
rows.push(row("a side effect, at rest", await sideEffects(world, gateway, () => performance.now() > calm)));

progress("a reload, with events, an outage of the engine and its recovery");
world.asked = [];
gateway.reloadPolicy();
while (world.asked.length === 0) await sleep(10);
rows.push(await signals(world, gateway, "an event amid the rechecks"));
world.engineIsDown = true;
const failedFrom = world.asked.length;
await sleep(OUTAGE_MS);
world.engineIsDown = false;
const failed = world.asked.length - failedFrom;
const done = (): boolean => world.asked.length - failed - EVENTS >= TASKS;
rows.push(row("a side effect amid the rechecks", await sideEffects(world, gateway, done)));

const seconds = ((world.asked.at(-1) ?? 0) - (world.asked[0] ?? 0)) / 1000;
console.log(["| What | Count | Median | p99 | Longest |", "|---|---:|---:|---:|---:|", ...rows].join("\n"));
console.log(`\n${TASKS} tasks were rechecked in ${seconds.toFixed(0)} s, with the engine down for ${OUTAGE_MS / 1000} s of them.`);
console.log(`Questions in the busiest second after its recovery: ${busiestSecond(world.asked.slice(failedFrom + failed))}.`);
const rightful = world.cancelled.filter((task) => task.startsWith("owner")).length;
console.log(`Rightful tasks cancelled: ${rightful}. Cancels sent twice: ${world.cancelled.length - new Set(world.cancelled).size}.`);
console.log(`Resident memory: ${gateway.residentMiB().toFixed(0)} MiB.`);
process.exit(0);
