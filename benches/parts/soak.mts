// How memory, descriptors, children and the store grow under mixed load with churn.

import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { meanwhile, repeat } from "../harness/flow.mts";
import type { Gateway } from "../harness/gateway.mts";
import { progress, sized } from "../harness/options.mts";
import { figure, image, paragraph } from "../harness/page.mts";
import { plot } from "../harness/plot.mts";
import { startSdkServer } from "../harness/sdk.mts";
import { oneNode } from "../harness/setups.mts";
import { sum } from "../harness/statistics.mts";
import { visit, visitTables } from "../harness/visit.mts";

const SECONDS = sized(60 * Number(process.env.MINUTES ?? 10), 9);
const SAMPLES = sized(300, 18);
/** A fixed pace, so that the levels do not depend on how busy the machine is. */
const VISITS_A_SECOND = 4;

const LEVELS: Record<string, (gateway: Gateway) => number> = {
  "Resident memory, MiB": ({ program }) => program.residentMiB(),
  "File descriptors": ({ program }) => program.descriptors(),
  "Child processes": ({ program }) => program.childCount(),
  "Store, MiB on disk": ({ folder }) => (statSync(join(folder, "state/store.redb")).blocks * 512) / 2 ** 20,
};

/** Shows which records make the store grow. */
async function reportRecords(gateway: Gateway): Promise<void> {
  await gateway.command("backup", "backup.json");
  const backup = readFileSync(join(gateway.folder, "backup.json"), "utf8");
  const { log, tasks, shelves } = JSON.parse(backup) as { log: object[]; tasks: object[]; shelves: { shelf: string }[] };
  const kinds = new Map([["log", log], ["tasks", tasks]]);
  for (const row of shelves) kinds.set(row.shelf, [...(kinds.get(row.shelf) ?? []), row]);
  const sizes = [...kinds].map(([kind, rows]) => ({ kind, count: rows.length, kibibytes: JSON.stringify(rows).length / 1024 }));
  const largest = sizes.toSorted((a, b) => b.kibibytes - a.kibibytes).slice(0, 4);
  for (const { kind, count, kibibytes } of largest) progress(`in the store: ${figure(count)} of ${kind}, ${figure(kibibytes)} KiB in a backup`);
}

export default async function soak(): Promise<string> {
  // What is kept for days by default must expire within the run.
  const setup = await oneNode({
    upstreams: visitTables(await startSdkServer()),
    keys: 'limits.session_time = "1m"\nlease = { duration = "5s", max_unattended = "1m" }',
    issuer: 'signals.remember = "1m"',
  });
  const [gateway, began] = [setup.gateways[0] as Gateway, performance.now()];
  const at = (seconds: number): Promise<void> => sleep(Math.max(0, began + seconds * 1000 - performance.now()));
  const reloads = meanwhile(sized(15_000, 2000), async (number) => (number % 2 ? gateway.admin("reload") : gateway.editPolicy()));
  const visits = repeat(SECONDS * VISITS_A_SECOND, 32, (number) => at(number / VISITS_A_SECOND).then(() => visit(setup, number)));
  const sampling = repeat(SAMPLES, 1, async (number) => {
    await at(((number + 1) * SECONDS) / SAMPLES);
    const levels = Object.values(LEVELS).map((level) => level(gateway));
    if (number % 15 === 14) progress(`${((number + 1) * SECONDS) / SAMPLES} of ${SECONDS} s: ${levels.map(figure).join(", ")}`);
    return levels;
  });
  const [samples] = await Promise.all([sampling, visits]);
  void reloads();
  await reportRecords(gateway);

  const series = Object.keys(LEVELS).map((title, index) => ({ title, values: samples.map((levels) => levels[index] ?? NaN) }));
  const memory = series[0]?.values ?? [];
  const mean = (third: number): string => figure(sum(memory.slice((third * SAMPLES) / 3, ((third + 1) * SAMPLES) / 3)) / (SAMPLES / 3));
  const minutes = samples.map((_, number) => ((number + 1) * SECONDS) / SAMPLES / 60);
  const svg = plot("Minutes", minutes, series.map(({ title, values }) => ({ title, lines: [{ values }] })));
  const means = paragraph(`Over the run's three thirds, memory averaged ${mean(0)}, ${mean(1)} and ${mean(2)} MiB.`);
  return `${image("soak", "Memory, descriptors, processes and store size over time", svg)}\n\n${means}`;
}
