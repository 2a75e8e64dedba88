// The time and memory that the auditor's commands take on a million receipts.

import assert from "node:assert/strict";

import { load } from "../harness/load.mts";
import { BINARY } from "../harness/gateway.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, table } from "../harness/page.mts";
import { need, run } from "../harness/program.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";

const [RECEIPTS, SECONDS] = [sized(1_000_000, 1000), sized(5, 1)];

export default async function audit(): Promise<string> {
  need("time");
  const gateway = await startRig(await startFixedServer());
  for (let calls = 0; calls < RECEIPTS; ) {
    calls += SECONDS * (await load({ url: gateway.url() }, SECONDS)).perSecond;
    progress(`${figure(calls)} calls`);
  }
  await gateway.program.stop("SIGTERM");

  const rows = [];
  for (const command of ["verify", "replay"]) {
    const { stdout, stderr } = await run(["time", "--format=%e %M", BINARY, "receipts", command], gateway.folder);
    const count = Number(/(\d+) (receipts verified|verdicts reproduced)/.exec(stdout)?.[1]);
    assert(count >= RECEIPTS, stdout);
    const [seconds = NaN, kibibytes = NaN] = stderr.trim().split("\n").at(-1)?.split(" ").map(Number) ?? [];
    const mebibytes = kibibytes / 1024;
    rows.push([`\`receipts ${command}\``, figure(count), `${figure(seconds)} s`, `${figure(mebibytes)} MiB`]);
  }
  return table(["Command", "Receipts", "Time", "Peak memory"], rows);
}
