// Rightful requests that are refused amid other people's revocations, token refreshes and reloads.

import assert from "node:assert/strict";

import { Client, textOf } from "../harness/client.mts";
import type { Answer } from "../harness/client.mts";
import { meanwhile, repeat } from "../harness/flow.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, share, table } from "../harness/page.mts";
import { docsTable } from "../harness/rig.mts";
import { Errand, startSdkServer } from "../harness/sdk.mts";
import { onEachSetup } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { token } from "../servers/issuer.mts";

const USERS = 32;
const REFRESH_EVERY = 97;

interface User {
  name: string;
  client: Client;
  running: object;
  finished: object;
}

/** How to ask, and what a rightful caller gets. */
type Request = [(user: User) => Promise<Answer>, string];

const READ: Request = [({ client }) => client.call("echo", { text: "hello" }), "hello"];
const WRITE: Request = [({ client }) => client.call("save", { doc: "plan", text: "" }), "saved"];
const STATUS: Request = [({ client, running }) => client.ask("tasks/get", running), "working"];
const RESULT: Request = [({ client, finished }) => client.ask("tasks/result", finished), "report on plan"];
const MIX = [READ, WRITE, READ, STATUS, READ, READ, WRITE, READ, RESULT, READ];

async function measure(setup: Setup): Promise<string[]> {
  const [count, errand] = [sized(100_000, 1000), new Errand()];
  const login = async (name: string): Promise<User> => {
    const client = await Client.open(setup.urls(), token(name));
    const running = await client.startTask("report", { doc: name, gate: errand.gate });
    return { name, client, running, finished: await client.startTask("report", { doc: "plan" }) };
  };
  const users = await repeat(USERS, 4, (number) => login(`user ${number}`));
  const revocations = meanwhile(100, async (number) => {
    const [name, own] = [`${setup.name} leaver ${number}`, new Errand()];
    const client = await Client.open(setup.urls(), token(name));
    await client.startTask("report", { doc: name, gate: own.gate });
    await setup.revoke(name);
    assert.notEqual(textOf(await client.call("save", { doc: name, text: "" })), "saved");
    own.goOn();
  });
  const reloads = meanwhile(1000, (number) =>
    Promise.all(setup.gateways.map((gateway) => (number % 2 ? gateway.admin("reload") : gateway.editPolicy()))),
  );
  let refused = 0;
  await repeat(count, USERS, async (number, lane) => {
    const [user, [ask, expected]] = [users[lane] as User, MIX[number % MIX.length] as Request];
    if (number % REFRESH_EVERY === 0) user.client.token = token(user.name);
    if (number > 0 && number % 20_000 === 0) progress(`  ${number} of ${count}`);
    const answer: Answer = await ask(user).catch((error: unknown) => ({ status: 0, body: String(error) }));
    if ((textOf(answer) ?? answer.result?.status) !== expected && refused++ < 5) progress(`refused: ${answer.status} ${answer.body}`);
  });
  const [revoked, reloaded] = await Promise.all([revocations(), reloads()]);
  errand.goOn();
  assert.equal(refused, 0, `${setup.name}: ${share(refused, count)} rightful requests were refused`);
  return [setup.name, share(refused, count), figure(revoked), figure(reloaded)];
}

export default async function refusals(): Promise<string> {
  const server = await startSdkServer();
  const rows = await onEachSetup({ upstreams: docsTable(server) }, measure);
  return table(["Setup", "Refused", "Revocations", "Reloads"], rows);
}
