// What a receipt says in a few words: how it ended, what it was about, and who was behind it.

import { changeSummary, isChange, keySummary } from "./changes.js";
import { h } from "./dom.js";
import { count, elapsed, number, short, words } from "./format.js";
import { aside } from "./table.js";
import { badge, code, describeSubject, muted, name, observeTag, pairs, prose, upstream, who } from "./widgets.js";

/** @import { Receipt } from "./types.js" */

const MOST_RESOURCES = 3;
const MOST_FACTS = 4;

/** @type {Record<string, string>} */
const METHODS = {
  "tasks/get": "poll",
  "(watchdog)": "recheck",
  "(commit)": "commit",
  "(egress)": "connection",
  "(keep)": "keeping the result",
  "(nested)": "nested call",
};

/** @param {Receipt} receipt */
export const isUnfinished = ({ outcome }) => outcome === "running" || outcome === "input_required";

/** @param {Receipt} receipt */
export const isAboutKey = ({ event }) => /^key_(created|rotated|updated)$/.test(event ?? "");

/**
 * An operator read names, or asked who can do what.
 * @param {Receipt} receipt
 */
export const isLook = ({ event }) => event === "searched" || event === "revealed" || event === "access_reviewed";

/**
 * What a look asked for, which its receipt has as JSON in place of a reason.
 * @param {Receipt} receipt
 */
export function question(receipt) {
  if (!isLook(receipt)) return null;
  try {
    const asked = factPairs(JSON.parse(receipt.revealed?.reason ?? ""));
    // These only shape the answer of a review.
    return pairs(asked.filter(([part, value]) => receipt.event !== "access_reviewed" || !(part === "by" || (part === "kind" && value === "all"))));
  } catch {
    return null;
  }
}

/** @param {Receipt} receipt */
export function outcome({ outcome, verdict, event, would_be, duration_ms, repeats }) {
  return [
    badge(outcome ?? verdict ?? event ?? ""),
    would_be && [" ", observeTag(would_be === "pending" ? "would wait" : `would ${would_be}`)],
    typeof duration_ms === "number" && [" ", h("span", { class: "muted nowrap" }, elapsed(duration_ms))],
    repeats ? [" ", h("span", { class: "muted nowrap" }, `${number(repeats + 1)} times`)] : null,
  ];
}

/** @param {Receipt} receipt */
export function subject(receipt) {
  const { tool, method, cause, about, facts, list, step } = receipt;
  const listed = /^(.+)\/list$/.exec(method ?? "")?.[1];
  return [
    listed && [h("span", { class: "kind" }, "list"), ` of ${listed.replace("/", " ")} `],
    list && muted(`${count(list.items, "item")}, ${number(list.denied)} hidden `),
    tool && h("strong", {}, name(tool), " "),
    method && !listed && (!tool || method !== "tools/call") && muted(step === "recheck" && method === "tasks/get" ? "recheck" : (METHODS[method] ?? method), " "),
    cause && muted(`cause: ${words(cause)} `),
    about && !cause && !isChange(receipt) && !question(receipt) && muted(isAboutKey(receipt) ? "key " : "about ", code(short(about)), " "),
    facts?.flaw && muted(`flaw: ${words(facts.flaw)} `),
  ];
}

/** @param {Record<string, unknown>} facts */
export const factPairs = (facts) => Object.entries(facts).map(([fact, value]) => /** @type {[string, string]} */ ([fact, typeof value === "string" ? value : JSON.stringify(value)]));

/** @param {Receipt} receipt */
export function what(receipt) {
  const { resources = [], facts = {} } = receipt.revealed ?? {};
  const known = factPairs(facts);
  return [
    changeSummary(receipt) ?? subject(receipt),
    keySummary(receipt),
    question(receipt),
    resources.slice(0, MOST_RESOURCES).map((resource) => [code(resource), " "]),
    resources.length > MOST_RESOURCES && muted("and more"),
    known.length > 0 && h("div", {}, pairs(known.slice(0, MOST_FACTS)), known.length > MOST_FACTS && muted(" and more")),
  ];
}

/** @param {Receipt} receipt */
export function caller(receipt) {
  const { revealed, subjects } = receipt;
  if (!revealed) {
    const hash = h("code", { class: "muted", title: "A keyed hash: equal names have equal hashes" }, `#${subjects?.principal?.slice(0, 6)}`);
    return subjects?.principal || revealed === null ? [subjects?.principal && hash, revealed === null && muted(" names erased")] : null;
  }
  const { approved_by, denied_by, operator, reason } = revealed;
  return [
    revealed.principal ? who(revealed) : describeSubject(revealed),
    approved_by && h("div", {}, "approved by ", h("strong", {}, name(approved_by))),
    denied_by && h("div", {}, "denied by ", h("strong", {}, name(denied_by))),
    operator && h("div", {}, "by ", h("strong", {}, name(operator))),
    reason && !question(receipt) && aside(prose(reason)),
  ];
}

/**
 * A decision says which mode it was made in, whatever the mode is now.
 * @param {Receipt} receipt
 */
export function server({ upstream: own, facts, would_be }) {
  return own ? upstream(own, facts && Boolean(facts.observed || would_be)) : null;
}
