// The dialog that revokes: name a caller, see what would stop, then stop it.

import { ApiError, get, send, session } from "./api.js";
import { Dialog, dismissAll } from "./dialog.js";
import { h, withFields } from "./dom.js";
import { effects } from "./effects.js";
import { capital } from "./format.js";
import { failure, notice } from "./notices.js";
import { checkedReason, reasonField } from "./reason.js";
import { href } from "./route.js";
import { button, describeSubject, input, looksOdd, NAMES } from "./widgets.js";

/** @import { Effects } from "./effects.js" */
/** @import { Caller, Name, Revocation, Stopped, Task } from "./types.js" */

/** @param {unknown} error */
const isOutage = (error) => error instanceof ApiError && (error.status === 0 || error.status >= 500);

/**
 * A replica lists its own copy of the revocations even while the store is down.
 * @param {Caller} subject
 */
async function isInForce(subject) {
  /** @type {{ revocations: Revocation[] }} */
  const { revocations } = await get("revocations", { order: "newest", limit: "100" });
  const wanted = { tenant: session.me?.tenant, ...subject };
  return revocations.some((own) => own.kind === "revoked" && NAMES.every((field) => (own.subject[field] ?? null) === (wanted[field] ?? null)));
}

/**
 * @param {Caller} [caller] Fills the form in, and is previewed at once.
 * @param {() => void} [revoked]
 */
export function openRevoke(caller, revoked) {
  const ownTenant = session.me?.tenant;
  /** @type {Caller} */
  const initial = { principal: caller?.principal, agent: caller?.agent, tenant: ownTenant ?? caller?.tenant };
  /** @type {Task[]} */
  let working = [];
  /** @type {{ stage: "previewed" | "unstored" | "done", subject: Caller, exact: boolean, answer?: Effects } | undefined} */
  let state;
  /** @type {Caller | undefined} Names that the gateway took for a slip, since they hold what cannot be seen. */
  let doubted;
  let edits = 0;

  /** @type {(subject: Caller, exact: boolean) => Promise<void>} */
  const preview = (subject, exact) => dialog.action.run(async () => {
    const asked = edits;
    state = doubted = undefined;
    try {
      /** @type {Omit<Effects, "stopped"> & { would_stop: Stopped }} */
      const answer = await send("POST", "revocations/preview", { ...subject, exact });
      if (asked === edits) state = { stage: "previewed", subject, exact, answer: { ...answer, stopped: answer.would_stop } };
    } catch (error) {
      // An outage is when revoking matters most, so it does not depend on its preview.
      if (asked === edits && isOutage(error)) state = { stage: "previewed", subject, exact };
      else if (asked === edits && !exact && Object.values(subject).some(looksOdd)) doubted = subject;
      throw error;
    }
  });

  const submitted = withFields((typed) => {
    // A field drops line breaks, which a name from a row must keep.
    const fields = NAMES.filter((field) => typed[field]);
    const untouched = fields.filter((field) => typed[field] === initial[field]?.replace(/[\r\n]/g, ""));
    const subject = Object.fromEntries(fields.map((field) => [field, untouched.includes(field) ? initial[field] : typed[field]]));
    return preview(subject, untouched.length === fields.length);
  });

  // Only what was shown can be revoked, so an edit takes the button away.
  function edited() {
    edits += 1;
    state = doubted = dialog.action.error = undefined;
    dialog.paint();
  }

  /** @param {NonNullable<typeof state>} shown */
  const revoke = ({ subject, exact }) => withFields(({ reason }) => dialog.action.run(async () => {
    try {
      state = { stage: "done", subject, exact, answer: await send("POST", "revocations", { ...subject, exact, reason: checkedReason(reason) }) };
      dialog.element.focus();
    } catch (error) {
      if (isOutage(error) && (await isInForce(subject).catch(() => false))) state = { stage: "unstored", subject, exact };
      throw error;
    } finally {
      revoked?.();
    }
  }));

  /** @param {Name} field */
  const entry = (field) => [
    input(capital(field), field, { value: initial[field], list: `known-${field}`, autofocus: field === "principal", readonly: field === "tenant" && Boolean(ownTenant) }),
    h("datalist", { id: `known-${field}`, "data-key": field },
      [...new Set(working.flatMap((task) => task[field] ?? []))].map((value) => h("option", { value }))),
  ];

  const names = () => h("form", { class: "stack", "data-key": "names", onsubmit: submitted, oninput: edited },
    h("p", { class: "muted" }, "It applies to callers that match every name that you give. To stop an agent for all of its users, give only the agent."),
    h("div", { class: "fields" }, NAMES.map(entry), h("div", { class: "actions" }, h("button", { class: state ? "step" : "step primary", ...dialog.action.props }, "Preview"))));

  /** @param {NonNullable<typeof state>} shown */
  function report({ stage, subject, answer }) {
    const everyone = ["Every caller with ", describeSubject(subject)];
    return [
      stage === "previewed" && h("p", {}, everyone, " will be refused until this is lifted."),
      stage === "unstored" && notice("warn", h("strong", {}, "In force at this replica, but not confirmed. "), everyone, " is refused here. Repeat until it succeeds."),
      stage === "done" && notice("good", h("strong", {}, "Revoked. "), everyone, " is refused until this is lifted."),
      answer && effects(answer, working, stage === "done"),
    ];
  }

  /** @param {NonNullable<typeof state>} shown */
  function decision(shown) {
    if (shown.stage === "done") return h("a", { href: href("revocations"), onclick: dismissAll }, "See the revocations in force");
    const verb = shown.stage === "unstored" ? "Repeat" : shown.answer ? "Revoke now" : "Revoke without a preview";
    return h("form", { class: "stack", "data-key": "decision", onsubmit: revoke(shown) },
      reasonField(),
      h("div", { class: "actions" }, h("button", { class: "danger", ...dialog.action.props }, verb), h("span", { class: "muted" }, "Lifting revives nothing that was cancelled.")));
  }

  /** @type {Dialog} */
  const dialog = new Dialog("Revoke access", () => [
    state?.stage !== "done" && names(),
    h("div", { class: "stack", "aria-live": "polite" }, state && report(state)),
    failure(dialog.action.error),
    doubted && h("div", { class: "actions" }, button("Take the name as typed", () => doubted && preview(doubted, true))),
    state && decision(state),
  ], "wide");
  dialog.open();
  if (caller) dialog.element.querySelector("form")?.requestSubmit();
  // They only add names to ids and suggestions to fields, so revoking must not depend on them.
  get("tasks", { status: "working", order: "newest", limit: "200" }).then((page) => {
    working = /** @type {{ tasks: Task[] }} */ (page).tasks;
    dialog.paint();
  }, () => {});
}
