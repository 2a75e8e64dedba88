// The memory of idle standing streams.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../harness/client.mts";
import { repeat } from "../harness/flow.mts";
import { Gateway } from "../harness/gateway.mts";
import { sized } from "../harness/options.mts";
import { figure, paragraph } from "../harness/page.mts";
import { docsTable } from "../harness/rig.mts";
import { ENDLESS } from "../servers/endless.mts";
import { token } from "../servers/issuer.mts";

export default async function streams(): Promise<string> {
  const gateway = await Gateway.start({ upstreams: docsTable(ENDLESS) });
  const { program } = gateway;
  // Each has a connection from its client and one to the server, and the gateway keeps some for others.
  const count = Math.min(sized(10_000, 1000), Math.floor(program.descriptorLimit() * 0.4));
  const open = async (number: number) => (await Client.open(gateway.url(), token(`user ${number}`))).listen();
  await open(count);
  const before = program.residentMiB();
  const opened = await repeat(count, 16, open);
  await sleep(2000);
  const grown = program.residentMiB() - before;
  assert(opened.every(({ stream }) => !stream.closed), "a stream was closed");
  const each = (grown * 1024) / count;
  return paragraph(`${figure(count)} idle streams take ${figure(grown)} MiB, or ${figure(each)} KiB each.`);
}
