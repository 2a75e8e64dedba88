// The share of a mixed load's verdicts that `leasegate receipts replay` reproduces.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import { meanwhile, repeat } from "../harness/flow.mts";
import type { Gateway } from "../harness/gateway.mts";
import { sized } from "../harness/options.mts";
import { paragraph, share } from "../harness/page.mts";
import { startSdkServer } from "../harness/sdk.mts";
import { onEachSetup } from "../harness/setups.mts";
import type { Setup } from "../harness/setups.mts";
import { sum } from "../harness/statistics.mts";
import { visit, visitTables } from "../harness/visit.mts";

/** Returns the count of decisions in its files, and of those reproduced. */
async function audit(gateway: Gateway): Promise<{ decisions: number; reproduced: number }> {
  await gateway.program.stop("SIGTERM");
  const folder = join(gateway.folder, "state/receipts");
  const files = readdirSync(folder).filter((name) => name.endsWith(".jsonl")).map((name) => join(folder, name));
  const decisions = sum(files.map((file) => readFileSync(file, "utf8").split('"type":"decision"').length - 1));
  const replay = async (): Promise<number> => Number(/(\d+) verdicts reproduced/.exec((await gateway.command("receipts", "replay")).stdout)?.[1]);
  const reproduced = await replay();
  await gateway.command("receipts", "verify");

  for (const file of files) writeFileSync(file, readFileSync(file, "utf8").replace('"verdict":"allow"', '"verdict":"deny"'));
  await assert.rejects(replay, /a different verdict/, "a forged verdict was reproduced");
  return { decisions, reproduced };
}

async function measure(setup: Setup): Promise<string> {
  const edits = meanwhile(500, async () => setup.gateways.forEach((gateway) => gateway.editPolicy()));
  await repeat(sized(150, 6), 8, (number) => visit(setup, number));
  await edits();
  const audits = await Promise.all(setup.gateways.map(audit));
  const [decisions, reproduced] = [sum(audits.map((own) => own.decisions)), sum(audits.map((own) => own.reproduced))];
  assert(decisions > 0 && reproduced === decisions, `${setup.name}: ${share(reproduced, decisions)} verdicts were reproduced`);
  return share(reproduced, decisions);
}

export default async function receipts(): Promise<string> {
  const [one, three] = await onEachSetup({ upstreams: visitTables(await startSdkServer()) }, measure);
  return paragraph(`Replay reproduced ${one} verdicts on one node and ${three} on three replicas.`);
}
