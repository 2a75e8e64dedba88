// One receipt in full.

import { get, may } from "./api.js";
import { eventDetails, isChange, ruleFigure } from "./changes.js";
import { Dialog } from "./dialog.js";
import { h } from "./dom.js";
import { words } from "./format.js";
import { failure, notice, sentence } from "./notices.js";
import { decided } from "./reason.js";
import { openRevoke } from "./revoke.js";
import { href } from "./route.js";
import { factPairs, isAboutKey, isUnfinished, outcome, question, server, subject } from "./summary.js";
import { at, button, callerFacts, code, facts, loading, muted, name, pairs, person, prose, when } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Receipt, Revealed } from "./types.js" */

const ID = /[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}/i;

/**
 * The whole of a refusal's message may be pasted, which can also name a request or a result.
 * @param {string} text
 */
export function receiptIdIn(text) {
  return ID.exec(text.slice(Math.max(0, text.search(/receipt/i))))?.[0] ?? text;
}

/**
 * @param {string | undefined} id
 * @returns {Child}
 */
function trail(id) {
  return id && h("a", { href: href("decisions", { task: id }), title: "Every receipt about it" }, code(id));
}

/** @param {string[] | undefined} names */
const listed = (names) => (names?.length ? names.map((own, index) => [index > 0 && ", ", code(own)]) : null);

/**
 * @param {Revealed} revealed
 * @param {Receipt} receipt
 */
function names(revealed, receipt) {
  const { approved_by, approved_at, denied_by, operator, details } = revealed;
  const asked = question(receipt);
  const reason = asked ? undefined : revealed.reason;
  const known = factPairs(revealed.facts ?? {});
  return [
    approved_by ? decided("Approved", { by: approved_by, at: approved_at, reason })
      : denied_by ? decided("Denied", { by: denied_by, reason })
      : operator && decided("Done", { by: operator, at: receipt.time, reason }),
    facts([
      ...callerFacts(revealed, person(revealed)),
      ["Asked for", asked?.length ? asked : null],
      ["Resources", revealed.resources?.length ? revealed.resources.map((resource) => h("div", {}, code(resource))) : null],
      ["Facts", known.length > 0 && pairs(known)],
      ["Destination", name(revealed.destination)],
      ["Listed", listed(revealed.allowed_items)],
      ["Hidden", listed(revealed.denied_items)],
      ["Reason", !approved_by && !denied_by && !operator && reason && prose(reason)],
    ]),
    details && eventDetails(details),
  ];
}

/** @param {Receipt} receipt */
function details(receipt) {
  const { revealed, facts: known, task } = receipt;
  const checks = Object.entries(known ?? {}).filter(([fact]) => fact !== "checkpoint");
  return [
    h("p", { class: "outcome" }, outcome(receipt), " ", subject(receipt), isUnfinished(receipt) && muted("as of ", at(receipt.readAt ?? 0))),
    h("ul", { class: "explanation" }, receipt.explanation?.map((own) => h("li", {}, sentence(own)))),
    receipt.rules?.map((rule) => ruleFigure(rule)),
    revealed === null && notice("info", "Its names are erased: the key of this part of the receipts is gone."),
    revealed && names(revealed, receipt),
    isChange(receipt) && !may("audit") && notice("info", "Only an auditor can see its details."),
    h("hr"),
    facts([
      ["Time", [when(receipt.time), h("div", { class: "muted" }, receipt.time)]],
      ["Verdict", receipt.outcome && receipt.verdict],
      ["Upstream", server(receipt)],
      ["Checkpoint", known && words(known.checkpoint)],
      ["Checks", checks.map(([fact, value]) => (value === true ? fact : `${fact}: ${words(String(value))}`)).join(", ")],
      ["Task", task && h("a", { href: href(`tasks/${task}`) }, code(task))],
      ["Call", receipt.execution !== task && trail(receipt.execution)],
      ["Approval", trail(receipt.grant ?? receipt.denial)],
      ["About", receipt.about && [trail(receipt.about), isAboutKey(receipt) && [" ", h("a", { href: href(`keys/${receipt.about}`) }, "The key")]]],
      ["Policy", code(receipt.policy)],
      ["Receipt id", h("a", { href: href(`decisions/${receipt.id}`) }, code(receipt.id))],
      ["In the chain", `line ${receipt.seq} of replica ${receipt.replica}`],
    ]),
  ];
}

/**
 * @param {string} id
 * @param {boolean} [reveal] Shows the names too, if the operator may see them.
 */
export function openReceipt(id, reveal = false) {
  /** @type {Receipt | undefined} */
  let receipt;
  /** @param {boolean} withNames */
  const load = (withNames) => dialog.action.run(async () => {
    const isAgain = receipt !== undefined;
    if (!ID.test(id)) throw new Error("This is no receipt id. One has 36 characters, such as `01a2d505-fdc9-7d0e-bd1c-c03c6c41df8f`");
    /** @type {Receipt} */
    const found = await get(`receipts/${encodeURIComponent(id)}`, { reveal: withNames ? "true" : undefined });
    receipt = { ...found, readAt: Date.now() };
    if (isAgain) dialog.element.focus();
  });
  /** @param {Receipt} shown */
  const actions = ({ revealed }) => h("div", { class: "actions" },
    may("audit") && revealed === undefined && [button("Show names", () => load(true), dialog.action.props), muted("Your look leaves a receipt.")],
    may("manage") && revealed?.principal && button("Revoke this caller…", () => openRevoke(revealed), { class: "risky" }),
  );
  /** @type {Dialog} */
  const dialog = new Dialog("Receipt", () => [
    receipt ? [details(receipt), actions(receipt)] : dialog.action.busy && loading(),
    failure(dialog.action.error),
  ], "sheet");
  dialog.open();
  void load(may("audit") && reveal);
}
