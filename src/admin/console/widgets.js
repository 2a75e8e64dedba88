// The small parts that every page is made of.

import { may, session } from "./api.js";
import { escaped, h, spelled } from "./dom.js";
import { capital, moment, relative, words } from "./format.js";
import { href } from "./route.js";

/** @import { Child, Props } from "./dom.js" */
/** @import { Route } from "./route.js" */
/** @import { Caller, Name } from "./types.js" */

/** @type {Name[]} */
export const NAMES = ["principal", "agent", "tenant", "session", "issuer"];

const TONES = {
  good: ["allow", "ok", "succeeded", "approved", "completed", "permit", "lifted", "declassified", "active", "drain_ended"],
  bad: ["deny", "denied", "approval_denied", "failing", "failed", "revoked", "cancel", "cancelled", "forbid", "went_on", "refused", "lost", "unreachable",
    "stopped", "credential_refused", "policy_refused", "config_refused", "ended_by_operator", "key_not_issued"],
  warn: ["pending", "retry", "approval", "approval_requested", "input_required", "outcome_unknown", "unknown", "draining", "drain_started"],
  held: ["quarantine", "quarantined", "withheld", "drained"],
  info: ["working", "running", "policy_changed", "config_changed", "depends", "key_created", "key_rotated", "key_updated"],
};

/** @param {string} state A verdict, a status or an event. */
export function tone(state) {
  return Object.entries(TONES).find(([, states]) => states.includes(state))?.[0] ?? "plain";
}

/** @param {string} state */
export function badge(state) {
  return h("span", { class: `badge ${tone(state)}` }, words(state));
}

export function observeTag(label = "observe") {
  return h("span", { class: "badge observe", title: "Observe mode records what policy would refuse, and lets it pass" }, label);
}

/**
 * @param {string} name
 * @param {boolean} [observed] By default, whether it is in observe mode now.
 */
export function upstream(name, observed = session.me?.observed.includes(name)) {
  return [name, observed && [" ", observeTag()]];
}

/**
 * A name from outside, kept from reordering the text around it if it is written right to left.
 * A space at either end makes it another name, so that is spelled out.
 * @param {string | null | undefined} text
 */
export function name(text) {
  if (!text) return null;
  const start = text.search(/[^ ]|$/);
  let end = text.length;
  while (end > start && text[end - 1] === " ") end -= 1;
  return h("bdi", {}, start > 0 && escaped(text.slice(0, start)), text.slice(start, end), end < text.length && escaped(text.slice(end)));
}

/**
 * @param {Caller} subject
 * @param {Child} [principal] What stands for its principal.
 */
export function describeSubject(subject, principal = name(subject.principal)) {
  return NAMES.filter((field) => subject[field]).map((field, index) =>
    [index > 0 && " and ", `${field} `, h("strong", {}, field === "principal" ? principal : name(subject[field]))]);
}

/**
 * Whether the gateway may take a name for a slip of the keyboard, unless it is told `exact`.
 * @param {string | null | undefined} text
 */
export const looksOdd = (text) => /^\s|\s$|[^ -~]/.test(text ?? "");

/**
 * The address of what a person can do.
 * @param {Caller} caller
 */
export function accessOf({ principal, tenant }) {
  return href("access", { principal: principal ?? "", ...(tenant && { tenant }), ...([principal, tenant].some(looksOdd) && { exact: "true" }) });
}

/**
 * A principal's name, which leads an auditor to what they can do.
 * @param {Caller} caller
 */
export function person(caller) {
  const text = name(caller.principal);
  return text && may("audit") ? h("a", { class: "person", href: accessOf(caller), title: "What can they do?" }, text) : text;
}

/** @param {Caller} caller */
const context = ({ tenant, agent }) => muted(tenant && [" (", name(tenant), ")"], agent && [" via ", name(agent)]);

/** @param {Caller} caller */
export const who = (caller) => [h("strong", {}, person(caller)), context(caller)];

/**
 * The same without a link, for a question that following one would abandon.
 * @param {Caller} caller
 */
export const plainWho = (caller) => [h("strong", {}, name(caller.principal)), context(caller)];

/** @param {string[]} names Groups, scopes or tools. */
export const tags = (names) => names.map((own) => [h("span", { class: "tag" }, name(own)), " "]);

/**
 * @param {Caller} caller
 * @param {Child} [shown] What stands for its principal.
 * @returns {[string, Child][]}
 */
export function callerFacts({ principal, tenant, agent, purpose, issuer, session }, shown = name(principal)) {
  return Object.entries({ principal, tenant, agent, purpose, issuer, session }).map(([field, value]) => [capital(field), field === "principal" ? shown : name(value)]);
}

/**
 * The same in fewer lines, for a card whose buttons should stay in sight.
 * @param {Caller} caller
 * @returns {[string, Child][]}
 */
export function briefCallerFacts(caller) {
  return [["Caller", who(caller)], ...callerFacts({ purpose: caller.purpose, issuer: caller.issuer })];
}

/** @param {...Child} children */
export const muted = (...children) => h("span", { class: "muted" }, children);

/** @param {string | null | undefined} text */
export const code = (text) => (text ? h("code", {}, text) : null);

/** @param {string | number} time */
export function at(time) {
  const exact = new Date(time).toISOString();
  return h("time", { datetime: exact, title: exact }, moment(time));
}

/**
 * A time to the second, and how far off it is.
 * @param {string} time
 */
export const when = (time) => [at(time), " ", h("span", { class: "muted nowrap" }, `(${relative(time)})`)];

/**
 * The same on two lines, for a cell.
 * @param {string} time
 */
export const stamp = (time) => [at(time), " ", h("span", { class: "aside nowrap" }, relative(time))];

/**
 * Text that keeps its spaces, tabs and line breaks.
 * @param {string} text
 */
export function prose(text) {
  const element = h("span", { class: "prose" }, text.split(/(\r?\n|\t)/).map((part, index) => (index % 2 ? new Text(part.slice(-1)) : part)));
  // A node for each line would make a long text slow to lay out.
  element.normalize();
  return element;
}

/**
 * @param {Child} label
 * @param {() => unknown} onclick
 * @param {Props} [props]
 */
export function button(label, onclick, props = {}) {
  return h("button", { type: "button", onclick: () => void onclick(), ...props }, label);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Props} [props]
 */
export function input(label, name, props = {}) {
  const field = h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...props });
  return h("label", { class: "field", "data-key": name }, h("span", {}, label), field);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Record<string, string>} options Each value, with its label.
 * @param {string} [chosen]
 */
export function select(label, name, options, chosen) {
  const choices = Object.entries(options).map(([value, text]) => h("option", { value, selected: value === chosen }, spelled(text)));
  return h("label", { class: "field", "data-key": name }, h("span", {}, label), h("select", { name, "aria-label": label }, choices));
}

/**
 * @param {string} title
 * @param {Child} lead
 * @param {...Child} actions
 */
export function heading(title, lead, ...actions) {
  const text = h("div", {}, h("h1", {}, title), h("p", { class: "muted" }, lead));
  return h("header", { class: "heading" }, text, h("div", { class: "actions" }, actions));
}

/**
 * Links that each set one part of the address, and leave the rest.
 * @param {Route} route
 * @param {string} part
 * @param {Record<string, string>} options Each value, with its label.
 */
export function tabs({ page, query }, part, options) {
  const { [part]: chosen = "", ...others } = query;
  return h("div", { class: "tabs" }, Object.entries(options).map(([value, label]) =>
    h("a", { href: href(page, value ? { ...others, [part]: value } : others), "aria-current": value === chosen && "true" }, label)));
}

/**
 * Names with their values, on one line.
 * @param {[string, string][]} entries
 */
export function pairs(entries) {
  return entries.map(([key, value]) => [h("span", { class: "pair" }, muted(name(key)), " ", h("code", {}, name(value))), " "]);
}

/** @param {[string, Child][]} entries Those without a value are left out. */
export function facts(entries) {
  const given = entries.filter(([, value]) => value || value === 0);
  return h("dl", { class: "facts" }, given.map(([term, value]) => h("div", { "data-key": term }, h("dt", {}, term), h("dd", {}, value))));
}

/**
 * @param {string} title
 * @param {...Child} advice
 */
export function empty(title, ...advice) {
  return h("div", { class: "empty" }, h("h2", {}, title), h("p", {}, advice));
}

export const loading = () => h("p", { class: "loading" }, "Loading…");
