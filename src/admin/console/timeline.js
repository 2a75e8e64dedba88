// Draws a task's four clocks, and its verdicts at each checkpoint, over one axis of time.

import { h } from "./dom.js";
import { capital, clock, day, moment, words } from "./format.js";
import { openReceipt } from "./receipt.js";
import { code, muted, tone, when } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Receipt, Task } from "./types.js" */

/** @typedef {{ from: number, to: number }} Span */

const CHECKPOINTS = ["protected_read", "side_effect", "disclosure"];
const SECOND = 1000;
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400].map((step) => step * SECOND);
const MOST_TICKS = 6;

// Shapes as well as colours, around the point 0,0: by state, or else by tone.
const CROSS = "M-4-7l4 4l4-4l3 3l-4 4l4 4l-3 3l-4-4l-4 4l-3-3l4-4l-4-4z";
/** @type {Record<string, string>} */
const SHAPES = {
  cancel: CROSS,
  cancelled: CROSS,
  went_on: "M-5.5-7l12.5 7l-12.5 7z",
  good: "M-5.5 0a5.5 5.5 0 1 0 11 0a5.5 5.5 0 1 0-11 0",
  bad: "M-5.5-5.5h11v11h-11z",
  warn: "M0-7l7 12.5h-14z",
  held: "M0-7l7 7l-7 7l-7-7z",
  plain: "M-2.5-6h5v12h-5z",
};

/**
 * What is drawn. The TTL can be days and a lease seconds, so by default it fits what has happened.
 * @param {Task} task
 * @param {Receipt[]} receipts
 * @param {{ whole: boolean, isRunning: boolean }} options
 * @returns {Span}
 */
function extent(task, receipts, { whole, isRunning }) {
  const times = [task.created_at, task.cancel?.at ?? task.valid_until, whole && task.expires_at, ...receipts.map(({ time }) => time)]
    .flatMap((time) => (time ? [Date.parse(time)] : []))
    .concat(isRunning ? [Date.now()] : []);
  const [from, to] = [Math.min(...times), Math.max(...times)];
  const margin = Math.max(to - from, 5 * SECOND) * 0.05;
  return { from: from - margin, to: to + margin };
}

/**
 * Round local times within the span.
 * @param {Span} span
 */
function ticks({ from, to }) {
  const least = (to - from) / MOST_TICKS;
  const oneDay = 86400 * SECOND;
  const step = STEPS.find((own) => own >= least) ?? Math.ceil(least / oneDay) * oneDay;
  const offset = new Date(from).getTimezoneOffset() * 60 * SECOND;
  const first = Math.ceil((from - offset) / step) * step + offset;
  return Array.from({ length: Math.floor((to - first) / step) + 1 }, (_, at) => {
    const time = first + at * step;
    return { time, label: step >= oneDay ? day(time) : clock(time) };
  });
}

/**
 * Each policy that answered for the task, from when it first did.
 * @param {Task} task
 * @param {Receipt[]} receipts Oldest first.
 */
function revisions(task, receipts) {
  return [...receipts, { policy: task.policy_hash, time: task.issued_at }]
    .flatMap(({ policy, time }) => (policy ? [{ policy, from: Date.parse(time) }] : []))
    .sort((one, other) => one.from - other.from)
    .filter(({ policy }, at, all) => policy !== all[at - 1]?.policy);
}

/** @param {string} time */
function ending(time) {
  return [Date.parse(time) > Date.now() ? "ends " : "ended ", when(time)];
}

/** @param {Receipt} receipt */
function stateOf({ verdict, event }) {
  return verdict ?? event ?? "";
}

/** @param {Receipt} receipt */
function glyph(receipt) {
  const kind = tone(stateOf(receipt));
  return h("path", { class: `glyph ${receipt.would_be ? "observe" : kind}`, d: SHAPES[stateOf(receipt)] ?? SHAPES[kind] ?? SHAPES.plain });
}

/** @param {Receipt} receipt */
function labelOf(receipt) {
  return words(stateOf(receipt)) + (receipt.would_be ? `, would be ${receipt.would_be}` : "");
}

/**
 * @param {Task} task
 * @param {Receipt[]} newestFirst
 * @param {{ whole: boolean, isRunning: boolean }} options
 */
export function timeline(task, newestFirst, options) {
  const receipts = newestFirst.toReversed();
  const cancelledAt = task.cancel ? Date.parse(task.cancel.at) : Infinity;
  const span = extent(task, receipts, options);
  const axis = ticks(span);
  /** @param {number} time */
  const share = (time) => Math.min(100, Math.max(0, (100 * (time - span.from)) / (span.to - span.from)));
  /** @param {number} time */
  const x = (time) => `${share(time).toFixed(2)}%`;
  /** @type {(time: number, kind: string) => Child} */
  const rule = (time, kind) => time >= span.from && time <= span.to && h("line", { class: kind, x1: x(time), x2: x(time), y1: 0, y2: "100%" });

  /** @type {(kind: string, from: number, to: number) => Child} */
  const bar = (kind, from, to) => [
    h("rect", { class: `bar ${kind}`, x: x(from), width: `${Math.max(0.4, share(to) - share(from)).toFixed(2)}%`, y: 8, height: 14, rx: 3 }),
    to > span.to && h("svg", { class: "beyond", x: "100%", y: 15 }, h("path", { d: "M-11-4l4 4l-4 4" })),
  ];

  /** @param {Receipt} receipt */
  const mark = (receipt) =>
    h("svg", { class: "mark", "data-key": receipt.id, x: x(Date.parse(receipt.time)), y: 15, onclick: () => openReceipt(receipt.id) },
      h("title", {}, `${moment(receipt.time)} ${labelOf(receipt)} ${receipt.method ?? ""}`), glyph(receipt));

  // The drawing repeats the notes beside it and the table below it, which a screen reader gets instead.
  /** @type {(label: string, drawing: Child, note: Child) => Child} */
  const lane = (label, drawing, note) => h("div", { class: "lane", "data-key": label },
    h("span", {}, label),
    h("svg", { "aria-hidden": "true" },
      h("g", {}, axis.map(({ time }) => rule(time, "grid"))),
      h("g", {}, rule(Date.now(), "now"), rule(cancelledAt, "cancel")),
      h("g", {}, drawing)),
    muted(note));

  /** @type {(label: string, own: Receipt[]) => Child} */
  const marks = (label, own) => {
    const labels = own.map(labelOf);
    const tally = [...new Set(labels)].map((one) => `${labels.filter((other) => other === one).length} ${one}`);
    return lane(label, own.map(mark), tally.join(", ") || "none");
  };

  const policies = revisions(task, receipts);
  const policy = policies.at(-1)?.policy;
  // A change of policy ends a lease early. With none running, the record has the task's first.
  const leaseStart = Date.parse(task.issued_at);
  const change = policies.find((own) => own.from > leaseStart && own.policy !== task.policy_hash);
  const leaseEnd = Math.min(Date.parse(task.valid_until), change?.from ?? Infinity);
  const wasRenewed = receipts.some(({ verdict, time }) => verdict === "allow" && Date.parse(time) >= leaseEnd);
  const ender = cancelledAt < leaseEnd ? "the cancel" : leaseEnd < Date.parse(task.valid_until) && "a new policy";
  const leaseNote = wasRenewed ? "renewals are not drawn" : ender ? `ended by ${ender}` : ending(task.valid_until);

  const checkpoints = new Set([...CHECKPOINTS, ...receipts.flatMap(({ facts }) => facts?.checkpoint ?? [])]);
  const { credential_issued_at: issued, credential_expires_at: expires } = task;
  const kinds = [...new Map(receipts.map((receipt) => [labelOf(receipt), receipt]))];
  /** @type {(symbol: Child, label: string) => Child} */
  const key = (symbol, label) => h("span", {}, h("svg", { viewBox: "-8 -8 16 16" }, symbol), label);

  return h("div", { class: "timeline" },
    h("div", { class: "lane axis" }, h("h3", {}, "Clocks"),
      h("svg", { "aria-hidden": "true" }, axis.map(({ time, label }) => h("text", { x: x(time), y: 18 }, label)))),
    lane("TTL", bar("ttl", Date.parse(task.created_at), Date.parse(task.expires_at)), ending(task.expires_at)),
    lane("Credential", bar("credential", issued ? Date.parse(issued) : -Infinity, expires ? Date.parse(expires) : Infinity), expires ? ending(expires) : "has no expiry"),
    lane("Lease", bar("lease", leaseStart, Math.min(leaseEnd, cancelledAt)), leaseNote),
    lane("Revision",
      policies.map(({ from }, at) => bar(at % 2 ? "revision other" : "revision", from, policies[at + 1]?.from ?? Infinity)),
      [policy ? ["policy ", code(policy.slice(0, 8))] : "no policy", policies.length > 1 && ", changed", task.data_revision && [", data ", code(task.data_revision)]]),
    h("h3", {}, "Checkpoints"),
    [...checkpoints].map((own) => marks(capital(words(own)), receipts.filter(({ facts }) => facts?.checkpoint === own))),
    marks("Events", receipts.filter(({ type }) => type === "event")),
    h("p", { class: "legend", "aria-hidden": "true" },
      kinds.map(([label, receipt]) => key(glyph(receipt), label)),
      Date.now() <= span.to && key(h("line", { class: "now", y1: -8, y2: 8 }), "now")),
  );
}
