// The dialogs that rotate, change and revoke a key.

import { ApiError, send, withQuery } from "./api.js";
import { Dialog } from "./dialog.js";
import { h, withFields } from "./dom.js";
import { effects } from "./effects.js";
import { short } from "./format.js";
import { chosenEnd, endFields, grantFacts, NameSet } from "./keyfields.js";
import { KeyWork } from "./keywork.js";
import { Poll } from "./live.js";
import { failure, notice, warnings } from "./notices.js";
import { checkedReason, reasonField } from "./reason.js";
import { Handover } from "./secret.js";
import { button, code, facts, muted, plainWho, select, when } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Effects } from "./effects.js" */
/** @import { Fields } from "./keyfields.js" */
/** @import { IssuedKey, Key, Stopped } from "./types.js" */

/** @typedef {(key: Key) => void} Changed Shows the key as it is now. */

const OVERLAPS = { "0s": "Ends now", "15m": "Works for 15 minutes", "1h": "Works for an hour", "1d": "Works for a day", "7d": "Works for 7 days", "30d": "Works for 30 days" };

/** @param {Key} key */
const which = (key) => h("p", {}, "Key ", code(short(key.id)), " of ", plainWho(key));

/**
 * @param {Dialog} dialog
 * @param {...Child} children
 */
function outcome(dialog, ...children) {
  return h("div", { class: "stack", "data-key": "outcome" }, children, h("div", { class: "actions" }, button("Done", () => dialog.element.close(), { class: "primary" })));
}

/**
 * @param {Key} key
 * @param {Changed} changed
 */
export function openRotate(key, changed) {
  const onsubmit = withFields(({ overlap, reason }) => dialog.action.run(async () => {
    /** @type {IssuedKey} */
    const { key: secret, ...rotated } = await handover.ask(() => send("POST", `keys/${key.id}/rotate`, { overlap, reason: checkedReason(reason) }));
    changed(rotated);
    handover.showKey(secret, () => [
      which(key),
      notice("good", h("strong", {}, "Rotated. "), rotated.previous_expires_at ? ["The old secret works until ", when(rotated.previous_expires_at), "."] : "The old secret has ended."),
      warnings(rotated),
    ]);
  }));
  const form = () => h("form", { class: "stack", onsubmit },
    which(key),
    h("p", {}, "It gets a new secret and stays the same key, so its sessions, tasks and approvals go on. If the secret has leaked, revoke the key instead."),
    h("div", { class: "columns" }, select("The old secret", "overlap", OVERLAPS, "1h")),
    reasonField(),
    failure(dialog.action.error),
    h("div", { class: "actions" }, h("button", { class: "primary", ...dialog.action.props }, "Rotate")));

  /** @type {Dialog} */
  const dialog = new Dialog("Rotate the key", () => handover.render() ?? form(), "wide");
  const handover = new Handover(dialog);
  dialog.open();
}

/**
 * @param {Key} key
 * @param {Changed} changed
 */
export function openUpdate(key, changed) {
  const [groups, scopes] = [new NameSet("groups", key.groups), new NameSet("scopes", key.scopes)];
  /** @type {Fields} */
  let typed = {};
  /** @type {(Key & { changed: boolean, warnings: string[] }) | undefined} */
  let answer;
  const work = new KeyWork(key);
  const poll = new Poll(() => work.load(), () => dialog.paint());

  const onsubmit = withFields((fields) => dialog.action.run(async () => {
    const changes = { ...groups.changes(fields), ...scopes.changes(fields), ...chosenEnd(fields) };
    if (!Object.keys(changes).length) throw new Error("Change the groups, the scopes or the end first");
    const reason = checkedReason(fields.reason);
    work.hold(true);
    /** @type {NonNullable<typeof answer>} */
    const updated = await send("PATCH", `keys/${key.id}`, { ...changes, reason }).catch((error) => {
      // After any other failure, the change may be in force.
      if (error instanceof ApiError && error.status >= 400 && error.status < 500) work.hold(false);
      throw error;
    });
    answer = updated;
    changed(updated);
    void poll.now();
    dialog.element.focus();
  }));
  const oninput = withFields((fields) => {
    typed = fields;
    dialog.action.error = undefined;
    dialog.paint();
  });
  const form = () => h("form", { class: "stack", onsubmit, oninput },
    groups.render(),
    scopes.render(),
    endFields(typed, { "": key.expires_at ? "As it does now" : "Never, as now" }),
    reasonField(),
    failure(dialog.action.error),
    h("div", { class: "actions" }, h("button", { class: "primary", ...dialog.action.props }, "Save"), muted(work.before(), "Work that policy then refuses is cancelled.")));

  /** @type {Dialog} */
  const dialog = new Dialog("Change the key", () => [
    which(key),
    h("div", { class: "stack", role: "status" }, answer && notice("good", h("strong", {}, answer.changed ? "The change is in force." : "The key was already like this."))),
    answer ? outcome(dialog, facts(grantFacts(answer)), warnings(answer), work.after(poll.error)) : form(),
  ], "wide");
  dialog.onGone = () => poll.stop();
  dialog.open();
  void poll.now();
}

/**
 * @param {Key} key
 * @param {Changed} changed
 */
export function openRevokeKey(key, changed) {
  /** @type {Effects | undefined} */
  let preview;
  /** @type {Effects | undefined} */
  let answer;

  const onsubmit = withFields(({ reason }) => dialog.action.run(async () => {
    answer = await send("DELETE", withQuery(`keys/${key.id}`, { reason: checkedReason(reason) }));
    changed({ ...key, status: "revoked", ended: true });
    dialog.element.focus();
  }));
  const form = () => h("form", { class: "stack", onsubmit },
    h("p", {}, "It stops working at once, and for good. The principal's other keys and tokens go on working."),
    h("div", { class: "stack", "aria-live": "polite" }, preview && effects(preview, [], false)),
    reasonField({ autofocus: true }),
    failure(dialog.action.error),
    h("div", { class: "actions" }, h("button", { class: "danger", ...dialog.action.props }, "Revoke the key")));

  /** @type {Dialog} */
  const dialog = new Dialog("Revoke this key?", () => [
    which(key),
    h("div", { class: "stack", role: "status" }, answer && notice("good", h("strong", {}, "Revoked."))),
    answer ? outcome(dialog, effects(answer, [], true)) : form(),
  ], "wide");
  dialog.open();
  // Revoking must not depend on its preview. A key's id needs no check of its spelling.
  send("POST", "revocations/preview", { issuer: "leasegate", session: key.id }).then((found) => {
    const { would_stop, ...rest } = /** @type {{ would_stop: Stopped }} */ (found);
    preview = { ...rest, stopped: would_stop, warnings: [] };
    dialog.paint();
  }, () => {});
}
