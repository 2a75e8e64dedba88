// What each kind of request asks of Redis, and from that what a large fleet needs.

import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, textOf } from "../harness/client.mts";
import { startCrowd } from "../harness/crowd.mts";
import { repeat, until } from "../harness/flow.mts";
import type { Gateway } from "../harness/gateway.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, paragraph, table } from "../harness/page.mts";
import type { Redis } from "../harness/redis.mts";
import { docsTable } from "../harness/rig.mts";
import { startSdkServer } from "../harness/sdk.mts";
import { threeReplicas } from "../harness/setups.mts";
import { sum } from "../harness/statistics.mts";
import { ENDLESS } from "../servers/endless.mts";
import { engine, ENGINE_KEY } from "../servers/engine.mts";
import { token } from "../servers/issuer.mts";

const [EACH, TASKS] = [sized(100, 10), sized(5000, 200)];
const REST_SECONDS = sized(4, 2);
const FLEET = { tasks: 10_000_000, leaseSeconds: 30 };
/** The default of `rechecks_per_second`, without an outside engine. */
const PACE = 5000;

type Counts = Map<string, number>;

/** Counts the commands that gateways send during `job`, a script's by the name of its operation. */
async function commands(redis: Redis, job: () => Promise<unknown>): Promise<Counts> {
  const [monitor, counts] = [redis.connect(), new Map<string, number>()];
  let [watching, ended] = [false, false];
  createInterface(monitor).on("line", (line) => {
    const name = /"EVALSHA" "\w+" "\d+"(?: "\{leasegate\}:\w+")+ "(\w+)"/.exec(line)?.[1] ?? /:\d+\] "(\w+)"/.exec(line)?.[1];
    watching = true;
    ended ||= name === "ECHO";
    if (name && !ended) counts.set(name, (counts.get(name) ?? 0) + 1);
  });
  monitor.write("MONITOR\r\n");
  await until("Redis is watched", () => watching);
  await job();
  await redis.ask("ECHO end");
  await until("Redis has told all", () => ended);
  monitor.destroy();
  return counts;
}

function row(name: string, counts: Counts, units: number): string[] {
  const each = [...counts].map(([command, count]) => [command, Math.round((10 * count) / units) / 10] as const).filter(([, count]) => count > 0);
  const listed = each.toSorted(([, a], [, b]) => b - a).map(([command, count]) => `${count === 1 ? "" : `${count} × `}\`${command}\``);
  progress(`${name}: ${listed.join(", ") || "nothing"}`);
  return [name, figure(sum(each.map(([, count]) => count)))];
}

export default async function store(): Promise<string> {
  const upstreams = `${docsTable(ENDLESS)}\n[upstreams.sdk]\nurl = "${await startSdkServer()}"`;
  // The engine shows when rechecks are over, and with this lease none comes unasked.
  const setup = await threeReplicas({ upstreams, keys: `${ENGINE_KEY}\nlease = { duration = "1h", rechecks_per_second = ${PACE} }` });
  const [redis, gateway] = [setup.redis as Redis, setup.gateways[0] as Gateway];
  const rest = await commands(redis, () => sleep(REST_SECONDS * 1000));
  const rows = [row("idle replica, per second", rest, REST_SECONDS * setup.gateways.length)];
  const measure = async (name: string, units: number, job: () => Promise<unknown>): Promise<void> => {
    const began = performance.now();
    const counts = await commands(redis, job);
    const rests = (performance.now() - began) / 1000 / REST_SECONDS;
    rows.push(row(name, new Map([...counts].map(([command, count]) => [command, count - rests * (rest.get(command) ?? 0)])), units));
  };
  const each = (name: string, job: (number: number) => Promise<unknown>): Promise<void> => measure(name, EACH, () => repeat(EACH, 1, job));
  const recheck = async (count: number): Promise<void> => {
    engine.asked.length = 0;
    await gateway.admin("invalidations", { resource: "document" });
    await until("every task was rechecked", () => engine.asked.length >= count);
    await sleep(50);
  };

  const [client, sdk] = [await Client.open(gateway.url(), token("alice")), await Client.open(gateway.url("sdk"), token("alice"))];
  const [running, finished] = [[] as object[], await repeat(EACH, 1, (number) => sdk.startTask("report", { doc: `${number}` }))];
  await client.expect("echo", { text: "hello" }, "hello");
  await each("leased read", () => client.expect("echo", { text: "hello" }, "hello"));
  await each("side effect", () => client.expect("save", { text: "hello" }, "hello"));
  await each("task result", async (number) => assert.equal(textOf(await sdk.ask("tasks/result", finished[number])), `report on ${number}`));
  await each("task start", async (number) => running.push(await client.startTask("report", { doc: `${number}` })));
  await each("task status", (number) => client.result("tasks/get", running[number]));
  await measure("task recheck", EACH, () => recheck(EACH));
  await each("task cancel", (number) => client.result("tasks/cancel", running[number]));
  await each("revoking a user without tasks", (number) => gateway.admin("revocations", { principal: `user ${number}` }));

  const info = async (section: string, field: string): Promise<number> =>
    Number(new RegExp(`${field}:([\\d.]+)`).exec(await redis.ask(`INFO ${section}`))?.[1]);
  const bytes = async (): Promise<number> => info("memory", "used_memory_dataset");
  const seconds = async (): Promise<number> => (await info("cpu", "used_cpu_sys")) + (await info("cpu", "used_cpu_user"));
  const empty = await bytes();
  await startCrowd(gateway, TASKS);
  const [bytesEach, before] = [((await bytes()) - empty) / TASKS, await seconds()];
  await recheck(TASKS);
  const secondsEach = ((await seconds()) - before) / TASKS;
  return `${table(["Operation", "Round trips"], rows)}\n\n${fleet(bytesEach, secondsEach)}`;
}

function fleet(bytesEach: number, secondsEach: number): string {
  const cores = (FLEET.tasks / FLEET.leaseSeconds) * secondsEach;
  return paragraph(
    `A live task takes ${figure(bytesEach)} bytes in Redis, and its recheck ${figure(secondsEach * 1e6)} µs of Redis's CPU.`,
    `By extrapolation, ${figure(FLEET.tasks)} live tasks need ${figure((bytesEach * FLEET.tasks) / 2 ** 30)} GiB.`,
    `With a ${FLEET.leaseSeconds} s lease and no shared policy questions, their rechecks need ${figure(cores)} Redis cores.`,
    `Redis runs commands on one core, so rechecks alone saturate it unless the lease exceeds ${figure(FLEET.leaseSeconds * cores)} s.`,
  );
}
