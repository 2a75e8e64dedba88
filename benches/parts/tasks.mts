// Whether ten times as many live tasks slow anything down.

import assert from "node:assert/strict";

import { startCrowd, TASKS_EACH } from "../harness/crowd.mts";
import type { Owner } from "../harness/crowd.mts";
import { alternate, repeat, timed } from "../harness/flow.mts";
import { Gateway } from "../harness/gateway.mts";
import { sized } from "../harness/options.mts";
import { figure, spread, table } from "../harness/page.mts";
import { docsTable } from "../harness/rig.mts";
import { median } from "../harness/statistics.mts";
import { cancels, ENDLESS } from "../servers/endless.mts";

const [FEW, MANY] = [sized(10_000, 200), sized(100_000, 2000)];
const [ROUNDS, OWNERS_A_ROUND] = [sized(7, 3), sized(30, 3)];

const OPERATIONS: Record<string, (owner: Owner, gateway: Gateway) => Promise<void>> = {
  "task status": async ({ client, tasks }) => assert.equal((await client.result("tasks/get", tasks[0])).status, "working"),
  "listing an owner's tasks": async ({ client }) => assert.equal((await client.result("tasks/list")).tasks?.length, TASKS_EACH),
  "revoking an owner": async ({ name, tasks }, gateway) => {
    await gateway.admin("revocations", { principal: name });
    assert(tasks.every((_, number) => cancels.has(`${name} ${number}`)), "a revocation left a task running");
  },
};

async function fill(count: number): Promise<{ gateway: Gateway; owners: Owner[] }> {
  const gateway = await Gateway.start({ upstreams: docsTable(ENDLESS) });
  return { gateway, owners: await startCrowd(gateway, count, `one of ${count}:`) };
}

export default async function tasks(): Promise<string> {
  const crowds = { few: await fill(FEW), many: await fill(MANY) };
  const medians = await alternate(ROUNDS, crowds, async ({ gateway, owners }) => {
    const step = Math.floor(owners.length / OWNERS_A_ROUND);
    const chosen = Array.from({ length: OWNERS_A_ROUND }, (_, number) => owners.splice(number * (step - 1), 1)).flat();
    const times = [];
    for (const operate of Object.values(OPERATIONS)) {
      times.push(median(await repeat(chosen.length, 1, (number) => timed(() => operate(chosen[number] as Owner, gateway)))));
    }
    return times;
  });
  const rows = Object.keys(OPERATIONS).map((name, index) => {
    const of = (rounds: number[][]): number[] => rounds.map((round) => round[index] ?? NaN);
    return [name, spread(of(medians.few), "ms"), spread(of(medians.many), "ms")];
  });
  const [small, big] = [crowds.few.gateway.program.residentMiB(), crowds.many.gateway.program.residentMiB()];
  const memory = ["resident memory", `${figure(small)} MiB`, `${figure(big)} MiB`];
  return table(["Measure", `${figure(FEW)} tasks`, `${figure(MANY)} tasks`], [...rows, memory]);
}
