// Markdown, and its place in docs/reference/performance.md.

import assert from "node:assert/strict";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { availableParallelism, cpus, totalmem } from "node:os";
import { join } from "node:path";

import { options, progress, ROOT } from "./options.mts";
import { median } from "./statistics.mts";

const PAGE = join(ROOT, "docs/reference/performance.md");
const writes = !options.quick && !options["no-write"];

/** Three significant digits, or all that stand before the point. */
export function figure(value: number): string {
  assert(Number.isFinite(value), "a figure has no samples");
  return value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

/** The median, and the range. */
export function spread(values: number[], unit = ""): string {
  return `${figure(median(values))}${unit && ` ${unit}`} (${figure(Math.min(...values))}–${figure(Math.max(...values))})`;
}

export function share(part: number, whole: number): string {
  return `${figure(part)} of ${figure(whole)}`;
}

/** Joins the sentences, and wraps them like the rest of the page. */
export function paragraph(...sentences: string[]): string {
  return sentences.join(" ").replace(/(.{1,100})(?: |$)/g, "$1\n").trimEnd();
}

export function table(head: string[], rows: string[][]): string {
  const line = (cells: string[]): string => `| ${head.map((_, index) => cells[index] ?? "").join(" | ")} |`;
  return [line(head), `|${"---|".repeat(head.length)}`, ...rows.map(line)].join("\n");
}

/** For what is too long for the page. Returns the file's path. */
export function artifact(name: string, folder = "target/bench"): string {
  mkdirSync(join(ROOT, folder), { recursive: true });
  progress(`writing ${folder}/${name}`);
  return join(ROOT, folder, name);
}

/** Saves a plot, and returns the Markdown that shows it. */
export function image(name: string, description: string, svg: string): string {
  writeFileSync(artifact(`${name}.svg`, writes ? "docs/reference/performance" : undefined), svg);
  return `![${description}](performance/${name}.svg)`;
}

/** Each block names its own hardware, since parts can be run apart. */
export function publish(part: string, markdown: string): void {
  const processor = cpus()[0]?.model.replace(/\((R|TM)\)|Processor|@/g, "").replace(/ +/g, " ").trim();
  const hardware = `${availableParallelism()} cores, ${processor}, ${Math.round(totalmem() / 2 ** 30)} GiB`;
  const block = `${markdown}\n\n<sub>\`scripts/bench ${options.quick ? "--quick " : ""}${part}\`: ${hardware}</sub>`;
  console.log(`\n${block}\n`);
  if (!writes) return;
  const [page, open, close] = [readFileSync(PAGE, "utf8"), `<!-- bench ${part} -->`, "<!-- end -->"];
  const start = page.indexOf(open);
  const end = page.indexOf(close, start);
  assert(start >= 0 && end >= 0, `docs/reference/performance.md lacks ${open} and ${close}`);
  writeFileSync(PAGE, `${page.slice(0, start)}${open}\n${block}\n${page.slice(end)}`);
}
