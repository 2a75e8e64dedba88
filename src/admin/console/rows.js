// Tables of receipts: one row for each, or one for each call with the rest folded under it.

import { isChange } from "./changes.js";
import { Action } from "./dialog.js";
import { h } from "./dom.js";
import { Feed } from "./feed.js";
import { count, words } from "./format.js";
import { coverage, failure } from "./notices.js";
import { openReceipt } from "./receipt.js";
import { caller, isUnfinished, outcome, server, subject, what } from "./summary.js";
import { aside, row, table } from "./table.js";
import { at, button, muted } from "./widgets.js";

/** @import { Receipt } from "./types.js" */

/** @type {(receipt: Receipt, reveal: boolean) => Element} */
const opener = (receipt, reveal) => button(at(receipt.time), () => openReceipt(receipt.id, reveal || isChange(receipt)), { class: "link", "data-row": true });

/** @param {Receipt} receipt */
const checkpoint = ({ facts }) => (facts ? [words(facts.checkpoint), facts.leased && muted(" on a lease")] : muted("event"));

/**
 * @param {Receipt[]} receipts
 * @param {{ reveal?: boolean, callers?: boolean }} shown
 */
export function receiptTable(receipts, { reveal = false, callers = true }) {
  const columns = ["Time", "Verdict", "What", ...(callers ? ["Caller"] : []), "Upstream", "Checkpoint"];
  return table(columns, receipts.map((receipt) =>
    row(receipt.id, [opener(receipt, reveal), outcome({ ...receipt, outcome: undefined, duration_ms: undefined }), what(receipt), ...(callers ? [caller(receipt)] : []), server(receipt), checkpoint(receipt)])));
}

/**
 * @param {Feed} feed
 * @param {boolean} reveal
 * @param {() => void} paint
 * @returns {() => Element} Draws the feed's rows, and remembers which are unfolded.
 */
export function callTable(feed, reveal, paint) {
  const columns = ["Time", "Outcome", "What", "Caller", "Upstream"];
  /** @type {Map<string, { under: Feed, loading: Action }>} */
  const unfolded = new Map();

  /** @param {Receipt} call */
  function toggle({ id, execution, time }) {
    if (unfolded.delete(id)) return paint();
    const [under, loading] = [new Feed({ task: execution, since: time }, paint), new Action(paint)];
    unfolded.set(id, { under, loading });
    void loading.run(() => under.older());
  }

  /** @param {Receipt} call */
  function fold(call) {
    const { polls = 0, rechecks = 0, refusals = 0 } = call.folded ?? {};
    const label = [polls && count(polls, "poll"), rechecks && count(rechecks, "recheck"), refusals && count(refusals, "refusal")].filter(Boolean).join(", ");
    return label && h("div", { class: "folder" }, button(label, () => toggle(call), { class: "link fold", "aria-expanded": String(unfolded.has(call.id)) }));
  }

  /** @param {Receipt} call */
  function folded(call) {
    const { under, loading } = unfolded.get(call.id) ?? {};
    if (!under || !loading) return null;
    const rows = under.rows?.filter(({ id }) => id !== call.id) ?? [];
    return [
      rows.map((own) => row(`${call.id} ${own.id}`, [opener(own, reveal), outcome(own), [subject(own), own.facts && muted("(", checkpoint(own), ")")], null, null], { class: "under" })),
      h("tr", { class: "under", "data-key": `${call.id} end` }, h("td", { colspan: columns.length }, h("div", { class: "stack" },
        failure(loading.error) || aside(under.rows ? ["As of ", at(under.readAt), ". A receipt that only repeats another is counted, and has no row."] : "Loading…"),
        coverage(under.coverage), under.footer()))),
    ];
  }

  // Only the newest rows are read again, so an older one that had not ended may have by now.
  /** @param {Receipt} call */
  const age = (call) => isUnfinished(call) && call.readAt && call.readAt < feed.readAt && aside("as of ", at(call.readAt));

  return () => table(columns, feed.rows?.map((call) => [
    row(call.id, [opener(call, reveal), [outcome(call), age(call)], [what(call), fold(call)], caller(call), server(call)]),
    folded(call),
  ]));
}
