// The speed of the rules for secrets, by `leasegate scan`.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { corpus } from "../harness/corpus.mts";
import { alternate } from "../harness/flow.mts";
import { BINARY, Gateway } from "../harness/gateway.mts";
import { sized } from "../harness/options.mts";
import { paragraph, spread } from "../harness/page.mts";
import { PROXY_CORE, run } from "../harness/program.mts";
import { docsTable } from "../harness/rig.mts";
import { SECRET } from "../harness/secret.mts";

const MEBIBYTES = sized(16, 1);

export default async function scan(): Promise<string> {
  const [{ folder }, text] = [new Gateway({ upstreams: docsTable("http://127.0.0.1:1/mcp") }), corpus(MEBIBYTES * 2 ** 20)];
  const files = { clean: { name: "clean", hits: 0 }, leak: { name: "leak", hits: 1 } };
  for (const { name, hits } of Object.values(files)) writeFileSync(join(folder, name), `${text} ${SECRET.repeat(hits)}\n`);
  const speeds = await alternate(sized(7, 1), files, async ({ name, hits }) => {
    const { stderr } = await run([...PROXY_CORE, BINARY, "scan", name], folder);
    const [, found, speed] = /(\d+) hits? in 1 file.* (\d+) MB\/s/.exec(stderr) ?? [];
    assert.equal(Number(found), hits, stderr);
    return Number(speed);
  });
  return paragraph(
    `\`leasegate scan\` reads ${MEBIBYTES} MiB at ${spread(speeds.clean, "MB/s")}, or ${spread(speeds.leak, "MB/s")} if the text ends in a key.`,
  );
}
