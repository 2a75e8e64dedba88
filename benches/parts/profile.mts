// Where the CPU time of the leased read and the side effect goes, by perf.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";

import { load } from "../harness/load.mts";
import { sized } from "../harness/options.mts";
import { artifact, paragraph } from "../harness/page.mts";
import { LOAD_CORE, need, newFolder, run } from "../harness/program.mts";
import { startFixedServer, startRig } from "../harness/rig.mts";
import { sum } from "../harness/statistics.mts";

const SECONDS = sized(4, 1);

/** The first that matches "OBJECT SYMBOL" counts. */
const AREAS: [string, RegExp][] = [
  ["kernel", /^\[kernel/],
  ["allocator", / _?mi_|__rust_(de|re)?alloc/],
  ["cryptography", /aws_lc|sha256|sha512|aes|polyval|25519/i],
  ["Cedar", /cedar_policy/],
  ["secret scanning", /leasegate::content|aho_corasick|regex/],
  ["receipts", /leasegate::receipts|serde|base64/],
  ["JSON", /leasegate::mcp/],
  ["other leasegate code", /leasegate::/],
  ["HTTP libraries", /\b(hyper|hyper_util|http|httparse|http_body\w*|bytes|axum\w*|reqwest|url)::/],
  ["tokio", /\b(tokio\w*|mio|futures\w*)::/],
  ["libc (copying)", /^(libc|\[vdso)/],
  ["other libraries", /./],
];

export default async function profile(): Promise<string> {
  need("perf", "linux-perf");
  const gateway = await startRig(await startFixedServer());
  const data = join(newFolder(), "perf.data");
  const shares = async (tool: string): Promise<Map<string, number>> => {
    const target = { url: gateway.url(), tool };
    await load(target, 1);
    const record = ["perf", "record", "--no-buildid-cache", "-e", "cpu-clock", "-F", "4999", "-o", data, "-p", `${gateway.program.pid}`];
    await Promise.all([load(target, SECONDS), run([...LOAD_CORE, ...record, "--", "sleep", `${SECONDS}`])]);
    const { stdout } = await run(["perf", "report", "-i", data, "--stdio", "--quiet", "--sort", "dso,symbol", "--show-nr-samples"]);
    writeFileSync(artifact(`perf.${tool}.txt`), stdout.replace(/ +$/gm, ""));
    const samples = new Map<string, number>();
    for (const [, count, place = ""] of stdout.matchAll(/^ *[\d.]+% +(\d+) +(.*)$/gm)) {
      const area = AREAS.find(([, pattern]) => pattern.test(place))?.[0] ?? "";
      samples.set(area, (samples.get(area) ?? 0) + Number(count));
    }
    const total = sum([...samples.values()]);
    assert(samples.has("kernel"), "perf saw nothing of the kernel; it needs kernel.perf_event_paranoid of 1 or less");
    return new Map(AREAS.map(([area]) => [area, (100 * (samples.get(area) ?? 0)) / total]));
  };
  const [read, write] = [await shares("echo"), await shares("save")];
  const areas = [...read].filter(([, own]) => own >= 0.05).toSorted(([, a], [, b]) => b - a);
  return paragraph(
    `A leased read's CPU time: ${areas.map(([area, own]) => `${area} ${own.toFixed(1)}%`).join(", ")}.`,
    `Cedar takes ${write.get("Cedar")?.toFixed(1)}% of a side effect's CPU time.`,
  );
}
