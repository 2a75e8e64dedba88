// Whether the engine is asked each time that a task's result is shown.

import assert from "node:assert/strict";

import { Client, textOf } from "../harness/client.mts";
import { repeat } from "../harness/flow.mts";
import { sized } from "../harness/options.mts";
import { paragraph, share } from "../harness/page.mts";
import { docsTable } from "../harness/rig.mts";
import { startSdkServer } from "../harness/sdk.mts";
import { onEachSetup } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { engine, ENGINE_KEY } from "../servers/engine.mts";
import { token } from "../servers/issuer.mts";

const TASKS = sized(100, 5);
/** The later ones come within the lease of the first, and each at another replica. */
const FETCHES = 3;

/** Fails unless a gateway checks and withholds every time, and a baseline never does. */
async function measure(setup: Setup): Promise<void> {
  let [rechecked, withheld] = [0, 0];
  await repeat(TASKS, 8, async (number) => {
    const doc = `${setup.name} ${number}`;
    const client = await Client.open(setup.urls(), token(doc));
    const task = await client.startTask("report", { doc });
    // Until it is done, so that what the engine is asked afterwards is about the fetch.
    while ((await client.result("tasks/get", task)).status !== "completed");
    for (let fetch = 0; fetch < FETCHES; fetch++) {
      const from = engine.asked.length;
      assert.equal(textOf(await client.ask("tasks/result", task)), `report on ${doc}`);
      const isAbout = ({ body }: { body: string }): boolean => body.includes('"disclose"') && body.includes(`"document","id":"${doc}"`);
      if (engine.asked.slice(from).some(isAbout)) rechecked++;
    }
    engine.denied.add(doc);
    if (!(await client.ask("tasks/result", task)).body.includes("report on")) withheld++;
  });
  const tasks = setup.gateways.length > 0 ? TASKS : 0;
  assert.equal(rechecked, tasks * FETCHES, `${setup.name}: ${share(rechecked, TASKS * FETCHES)} fetches were checked`);
  assert.equal(withheld, tasks, `${setup.name}: ${share(withheld, TASKS)} denied results were withheld`);
}

export default async function disclosures(): Promise<string> {
  const server = await startSdkServer();
  await onEachSetup({ keys: ENGINE_KEY, upstreams: docsTable(server) }, measure, server);
  return paragraph(
    `On one node and on three replicas, the gateway checked ${share(TASKS * FETCHES, TASKS * FETCHES)} fetches`,
    `and withheld ${share(TASKS, TASKS)} denied results.`,
  );
}
