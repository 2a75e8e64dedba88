// Calls by day, as stacked bars.

import { h } from "./dom.js";
import { count, number } from "./format.js";

/** @import { Usage } from "./types.js" */

const DAY_MS = 86_400_000;
const MOST_LABELS = 7;

/** @type {{ part: "allowed" | "pending" | "refused", tone: string }[]} */
export const PARTS = [{ part: "allowed", tone: "info" }, { part: "pending", tone: "warn" }, { part: "refused", tone: "bad" }];

/**
 * A round step that reaches `most` in at most four.
 * @param {number} most
 */
function stepFor(most) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(most / 4)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step * 4 >= most) ?? most;
}

/**
 * It spans the first day with a call to the last, since a day outside them may not have been searched.
 * @param {Usage[]} days In order, without those that had no call.
 */
export function plot(days) {
  /** @param {Usage | undefined} own */
  const indexOf = (own) => Date.parse(own?.day ?? "") / DAY_MS;
  const first = indexOf(days[0]);
  const length = indexOf(days.at(-1)) - first + 1;
  const width = Math.min(0.7, length / 10);
  const most = Math.max(1, ...days.map(({ calls, reads }) => calls + reads));
  const step = stepFor(most);
  const steps = Math.ceil(most / step);
  /** @param {number} day */
  const x = (day) => `${(100 * day) / length}%`;
  /** @param {number} calls */
  const share = (calls) => (100 * calls) / (steps * step);

  /** @param {Usage} own */
  function bar(own) {
    let below = 0;
    const words = `${own.day}: ${count(own.calls, "call")} and ${count(own.reads, "read")}; ${PARTS.map(({ part }) => `${number(own[part])} ${part}`).join(", ")}`;
    return h("g", { class: "day", "data-key": own.day }, h("title", {}, words), PARTS.map(({ part, tone }) => {
      below += own[part];
      return own[part] > 0 && h("rect", { class: tone, x: x(indexOf(own) - first + (1 - width) / 2), width: x(width), y: `${100 - share(below)}%`, height: `${share(own[part])}%` });
    }));
  }

  const levels = Array.from({ length: steps + 1 }, (_, at) => ({ calls: at * step, y: `${100 - share(at * step)}%` }));
  const every = Math.ceil(length / MOST_LABELS);
  const labelled = Array.from({ length: Math.ceil(length / every) }, (_, at) => length - 1 - at * every);
  const compact = new Intl.NumberFormat("en", { notation: "compact" });
  return h("div", { class: "plot" },
    h("svg", { role: "img", "aria-label": "Calls by day. The tab Day has the same figures as a table." },
      h("g", { class: "levels" }, levels.map(({ calls, y }) => [h("line", { x1: 0, x2: "100%", y1: y, y2: y }), h("text", { x: -8, y, dy: 4 }, compact.format(calls))])),
      days.map(bar),
      h("g", { class: "days" }, labelled.map((day) => h("text", { x: x(day + 0.5), y: "100%", dy: 18 }, new Date((first + day) * DAY_MS).toISOString().slice(5, 10))))));
}
