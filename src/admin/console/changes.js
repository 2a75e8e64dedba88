// The details of an event: above all, what a change of policy or config changed.

import { h } from "./dom.js";
import { capital, count, words } from "./format.js";
import { notice } from "./notices.js";
import { row, table } from "./table.js";
import { badge, code, facts, muted, prose, tags, when } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Details, Receipt, Rule } from "./types.js" */

const MOST_NAMED = 3;
const TIME = /^\d{4}-\d\d-\d\dT[\d:.]+Z$/;

/** @type {Record<string, string>} */
const WAYS = { edit: "an edit of the files", reload: "a reload", start: "the gateway's start" };
/** @type {Record<string, string>} */
const KEY_PARTS = { groups: "Groups", scopes: "Scopes", expires_at: "Ends", previous_expires_at: "Old secret ends" };

/**
 * These say nothing until their details are shown.
 * @param {Receipt} receipt
 */
export const isChange = ({ event }) => /^(policy|config)_(changed|refused)$/.test(event ?? "");

/**
 * @param {Rule} rule
 * @param {"added" | "removed"} [change]
 */
export function ruleFigure({ file, line, effect, text }, change) {
  return h("figure", { class: change },
    h("figcaption", {}, change && h("strong", {}, capital(change), " "), badge(effect), " ", code(line === null ? file : `${file}:${line}`)),
    text && h("pre", {}, prose(text)));
}

/**
 * @param {Receipt} receipt
 * @returns {Child} Null unless it is a change.
 */
export function changeSummary(receipt) {
  if (!isChange(receipt)) return null;
  const { files = [], settings = [], added_count, removed_count = 0, settings_count = 0, problem } = receipt.revealed?.details ?? {};
  const names = [...files, ...settings].map(({ name }) => name);
  const more = Math.max(names.length, settings_count) - MOST_NAMED;
  if (!receipt.revealed) return muted(receipt.event?.endsWith("refused") ? "Open it to see why" : "Open it to see what changed");
  return [
    names.slice(0, MOST_NAMED).map((name) => [code(name), " "]),
    more > 0 && muted(`and ${more} more `),
    added_count !== undefined && muted(`${count(added_count, "rule")} added, ${removed_count} removed`),
    problem && muted(problem.split("\n")[0]),
  ];
}

/**
 * @param {unknown} value
 * @returns {Child}
 */
function shown(value) {
  if (Array.isArray(value)) return value.length ? value.map((own) => [code(typeof own === "string" ? own : JSON.stringify(own)), " "]) : muted("none");
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "string") return TIME.test(value) ? when(value) : prose(value);
  return value === undefined ? null : JSON.stringify(value);
}

/**
 * The parts of a key that an event changed.
 * @param {Details} details
 */
function differences({ before = {}, after = {} }) {
  const parts = [...new Set([...Object.keys(before), ...Object.keys(after)])];
  return parts.map((part) => ({ part, from: before[part] ?? null, to: after[part] ?? null })).filter(({ from, to }) => JSON.stringify(from) !== JSON.stringify(to));
}

/** @type {(part: string, value: unknown) => Child} */
const keyPart = (part, value) => (value === null ? muted(part === "expires_at" ? "never" : "none") : Array.isArray(value) && value.length ? tags(value.map(String)) : shown(value));

/**
 * What an event did to a key, in one line for each part.
 * @param {Receipt} receipt
 */
export function keySummary({ revealed }) {
  return differences(revealed?.details ?? {}).filter(({ part }) => Object.hasOwn(KEY_PARTS, part)).map(({ part, from, to }) => {
    if (!Array.isArray(from) && !Array.isArray(to)) return h("div", {}, muted(`${KEY_PARTS[part]}: `), keyPart(part, to));
    const [old, now] = [[from ?? []].flat().map(String), [to ?? []].flat().map(String)];
    const [gained, lost] = [now.filter((own) => !old.includes(own)), old.filter((own) => !now.includes(own))];
    return h("div", {}, muted(`${KEY_PARTS[part]}: `), gained.length > 0 && ["added ", tags(gained)], lost.length > 0 && ["removed ", tags(lost)]);
  });
}

/** @param {Details} details */
export function eventDetails({ files, added, removed, added_count, removed_count, settings, settings_count, problem, via, first, cut, before, after, ...others }) {
  const changed = differences({ before, after });
  return [
    cut && notice("warn", h("strong", {}, "Some details are left out. "), "They did not all fit in the receipt."),
    first && notice("info", "This is the first config on record, so every setting counts as added."),
    facts([
      ["Found by", via && (WAYS[via] ?? via)],
      ["Files", files?.map(({ name, change }) => h("div", {}, code(name), " ", muted(change)))],
      ["Rules", added_count !== undefined && `${added_count} added, ${removed_count ?? 0} removed`],
      ["Settings", settings_count !== undefined && `${settings_count} changed`],
      ...Object.entries(others).map(([detail, value]) => /** @type {[string, Child]} */ ([capital(words(detail)), shown(value)])),
    ]),
    changed.length > 0 && table(["Changed", "Before", "After"], changed.map(({ part, from, to }) =>
      row(part, [KEY_PARTS[part] ?? capital(words(part)), keyPart(part, from), keyPart(part, to)]))),
    problem && h("pre", {}, prose(problem)),
    removed?.map((rule) => ruleFigure(rule, "removed")),
    added?.map((rule) => ruleFigure(rule, "added")),
    settings?.length ? table(["Setting", "Change", "From", "To"], settings.map(({ name, change, from, to }) => row(name, [code(name), change, shown(from), shown(to)]))) : null,
  ];
}
