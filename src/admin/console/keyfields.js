// The fields that making a key and changing one have in common.

import { session } from "./api.js";
import { h } from "./dom.js";
import { capital, relative } from "./format.js";
import { notice, sentence } from "./notices.js";
import { at, input, muted, name, select, tags } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Key, Question } from "./types.js" */

/** @typedef {Record<string, string>} Fields */

const ENDS = { never: "Never", "1d": "In a day", "30d": "In 30 days", "90d": "In 90 days", "365d": "In a year", date: "On a date" };

/** A key's groups or its scopes: a box for each that is known, and a field for more if the operator may name any. */
export class NameSet {
  #part;
  #held;
  #offered;
  #isFree;

  /**
   * @param {"groups" | "scopes"} part
   * @param {string[]} [held] Those that the key has.
   */
  constructor(part, held = []) {
    const given = session.me?.key_limits?.[part];
    this.#part = part;
    this.#held = held;
    this.#offered = [...new Set([...held, ...(given ?? [])])];
    this.#isFree = !given;
  }

  render() {
    const part = this.#part;
    const typed = (/** @type {string} */ label) => input(label, part, { placeholder: "Separate them with commas" });
    if (!this.#offered.length) return this.#isFree ? typed(capital(part)) : part === "groups" && h("p", { class: "muted" }, "You have been given no groups to hand out.");
    // A box is known by its place, since a form's value would not keep every character of a name.
    const boxes = this.#offered.map((own, place) =>
      h("label", { class: "check" }, h("input", { type: "checkbox", name: `${part}.${place}`, checked: this.#held.includes(own) }), name(own)));
    return h("fieldset", { "data-key": part }, h("legend", {}, capital(part)), h("div", { class: "actions" }, boxes), this.#isFree && typed(`Add ${part}`));
  }

  /**
   * A typed name that has a comma goes in double quotes.
   * @param {Fields} fields
   */
  chosen(fields) {
    const typed = [...(fields[this.#part] ?? "").matchAll(/\s*"([^"]+)"\s*(?=,|$)|[^,]+/g)].map(([whole, quoted]) => quoted ?? whole.trim());
    return [...new Set([...this.#offered.filter((_, place) => fields[`${this.#part}.${place}`]), ...typed.filter(Boolean)])];
  }

  /**
   * Only the difference is sent, so that it does not undo what another operator did meanwhile.
   * @param {Fields} fields
   */
  changes(fields) {
    const chosen = this.chosen(fields);
    const lists = { add: chosen.filter((own) => !this.#held.includes(own)), remove: this.#held.filter((own) => !chosen.includes(own)) };
    return Object.fromEntries(Object.entries(lists).filter(([, names]) => names.length).map(([verb, names]) => [`${verb}_${this.#part}`, names]));
  }
}

/**
 * @param {Fields} fields As they are filled in now.
 * @param {Fields} [first] A choice to put before the others.
 */
export function endFields({ ends }, first = {}) {
  return h("div", { class: "columns", "data-key": "end" },
    select("Ends", "ends", { ...first, ...ENDS }),
    ends === "date" && input("Last day, in UTC", "last_day", { type: "date", required: true }));
}

/**
 * @param {Fields} fields
 * @returns {{ expires_in?: string, expires_at?: string | null }} Empty if the end stays as it is.
 */
export function chosenEnd({ ends, last_day }) {
  if (!ends) return {};
  return ends === "never" ? { expires_at: null } : ends === "date" ? { expires_at: last_day } : { expires_in: ends };
}

/**
 * An end that was given as a date is shown as that date, which in local time may be the next.
 * @param {string | null} time
 */
export function endOf(time) {
  if (!time) return muted("never");
  const exact = new Date(time).toISOString();
  const shown = exact.includes("T23:59:59") ? [h("time", { datetime: exact, title: exact }, exact.slice(0, 10)), " ", h("span", { class: "muted nowrap" }, "end of day, UTC")] : at(time);
  return [shown, " ", h("span", { class: "aside nowrap" }, relative(time))];
}

/**
 * @param {Pick<Key, "groups" | "scopes" | "expires_at">} key
 * @returns {[string, Child][]}
 */
export function grantFacts({ groups, scopes, expires_at }) {
  return [["Groups", groups.length ? tags(groups) : muted("none")], ["Scopes", scopes.length ? tags(scopes) : muted("none")], ["Ends", endOf(expires_at)]];
}

/** @param {Question[]} asked */
export function questions(asked) {
  return asked.map(({ message }) => notice("warn", sentence(message)));
}
