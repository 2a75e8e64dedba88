// The reason that an operator gives for an action, and the record of who decided what.

import { h } from "./dom.js";
import { number } from "./format.js";
import { muted, name, prose, when } from "./widgets.js";

/** @import { Child } from "./dom.js" */

const MOST_BYTES = 1024;

/**
 * A text area, since Enter in a one-line field would act.
 * @param {{ required?: boolean, autofocus?: boolean, draft?: string }} [options]
 */
export function reasonField({ required = false, autofocus = false, draft } = {}) {
  return h("label", { class: "field", "data-key": "reason" },
    h("span", {}, "Reason ", muted(!required && "optional; ", "goes on record, and the agent is not told")),
    h("textarea", { name: "reason", "aria-required": String(required), rows: 2, autofocus }, new Text(draft)));
}

/**
 * Returns the reason to send, or throws what is wrong with it.
 * @param {string | undefined} typed
 * @param {{ required?: boolean }} [options]
 */
export function checkedReason(typed, { required = false } = {}) {
  const reason = typed?.trim() || undefined;
  if (required && !reason) throw new Error("Write a reason first");
  const bytes = new TextEncoder().encode(reason).length;
  if (bytes > MOST_BYTES) throw new Error(`This reason is too long: it takes ${number(bytes)} bytes, and ${number(MOST_BYTES)} fit`);
  return reason;
}

/**
 * Who decided, when and why.
 * @param {string} verb Such as "Approved".
 * @param {{ by?: string | null, at?: string | null, reason?: string | null }} decision
 * @returns {Child}
 */
export function decided(verb, { by, at, reason }) {
  return h("div", { class: "decided" },
    h("div", {}, verb, by && [" by ", h("strong", {}, name(by))], at && [" at ", when(at)]),
    reason && h("blockquote", {}, prose(reason)));
}
