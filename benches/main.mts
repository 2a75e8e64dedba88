// Runs the parts that the command line names, each in a process of its own so that none slows the next.

import { spawnSync } from "node:child_process";
import { resolve } from "node:path";

import { fail, named, options, progress, ROOT } from "./harness/options.mts";
import { publish } from "./harness/page.mts";

const PARTS = {
  cost: "CPU for a leased read and a side effect, beside nginx",
  contextforge: "the same read beside ContextForge",
  latency: "time added at one connection",
  large: "results of 1 MiB and 10 MiB",
  neighbours: "a quiet tenant beside each kind of loud one (or those whose name holds $KIND)",
  scan: "secret scanning",
  policies: "a fresh decision among 10 and 1,000 policies",
  instructions: "the hot path's instruction count; fails above its bound",
  profile: "where the hot path's time goes; the full report is left in target/bench",
  revocation: "time until every boundary is closed",
  late: "late side effects blocked",
  disclosures: "disclosures rechecked",
  refusals: "rightful requests refused",
  recheck: "time of a recheck",
  receipts: "receipts reproduced",
  audit: "verifying and replaying a million receipts",
  history: "searching ten million receipts (kept for the next run in the folder $RECEIPTS)",
  access: "an access review among 10,000 people and 1,000 tools",
  leases: "lease duration against exposure and engine load",
  watchdog: "revocation amid faults and the rechecks of 100,000 tasks (or $TASKS)",
  tasks: "10,000 and 100,000 live tasks",
  streams: "memory of idle streams",
  startup: "time until ready, and memory at rest",
  store: "operations on Redis, and what ten million tasks need",
  soak: "ten minutes (or $MINUTES) of mixed load",
};

const USAGE = `Usage: scripts/bench [--quick] [--no-write] [--skip PART]... [PART]...

Runs the parts, or all of them. Each prints its figures and rewrites them in docs/reference/performance.md.
A part fails, and writes nothing, if the gateway allows or refuses what it must not.
All parts take about an hour, of which history takes 20 minutes and soak ten. The script first installs what
scripts/test needs, and the part contextforge installs that gateway with pip.

  --quick      a smoke run of seconds, whose figures mean little; implies --no-write
  --no-write   leaves the docs alone, and puts plots in target/bench
  --skip PART  leaves that part out
  LEASEGATE    the binary to measure; without it, a release build is made

${Object.entries(PARTS).map(([name, about]) => `  ${name.padEnd(14)}${about}`).join("\n")}`;

const DEADLINE_MINUTES = (named.includes("history") ? 45 : 15) + Number(process.env.MINUTES ?? 0);

async function runHere(name: string): Promise<void> {
  setTimeout(() => {
    throw new Error(`${name} did not end within ${DEADLINE_MINUTES} minutes`);
  }, DEADLINE_MINUTES * 60_000);
  const part = (await import(`./parts/${name}.mts`)) as { default: () => Promise<string> };
  publish(name, await part.default());
}

/** Returns whether all of them ran to their end. */
function runEach(names: string[]): boolean {
  const flags = (["quick", "no-write"] as const).filter((flag) => options[flag]).map((flag) => `--${flag}`);
  const failed = names.filter((name, index) => {
    console.error(`[${index + 1}/${names.length}] ${name}`);
    const began = performance.now();
    const { status } = spawnSync(process.execPath, [import.meta.filename, "--here", ...flags, name], { stdio: "inherit" });
    progress(`${status === 0 ? "done" : "FAILED"} after ${((performance.now() - began) / 1000).toFixed(0)} s`);
    return status !== 0;
  });
  if (failed.length > 0) console.error(`Failed, and left as they were: ${failed.join(" ")}`);
  return failed.length === 0;
}

function build(): string {
  if (spawnSync("cargo", ["build", "--release", "--locked"], { stdio: "inherit" }).status !== 0) fail("the build failed");
  return resolve(ROOT, process.env.CARGO_TARGET_DIR ?? "target", "release/leasegate");
}

const unknown = [...named, ...options.skip].find((name) => !Object.hasOwn(PARTS, name));
if (unknown !== undefined) fail(`there is no part "${unknown}"\n\n${USAGE}`);
if (options.help) {
  console.log(USAGE);
} else if (options.here) {
  await runHere(named[0] ?? "");
  process.exit(0);
} else {
  if (process.platform !== "linux") fail("CPU time and memory are read from /proc, so this needs Linux");
  process.env.LEASEGATE ||= build();
  const names = (named.length > 0 ? named : Object.keys(PARTS)).filter((name) => !options.skip.includes(name));
  process.exit(runEach(names) ? 0 : 1);
}
