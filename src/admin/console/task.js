// One task: its timeline, its receipts and its lease record.

import { find, may, send } from "./api.js";
import { confirm, toast } from "./dialog.js";
import { h } from "./dom.js";
import { Feed } from "./feed.js";
import { short, words } from "./format.js";
import { coverage, notice } from "./notices.js";
import { openReceipt } from "./receipt.js";
import { openRevoke } from "./revoke.js";
import { href } from "./route.js";
import { receiptTable } from "./rows.js";
import { timeline } from "./timeline.js";
import { at, badge, button, callerFacts, code, empty, facts, heading, loading, muted, plainWho, upstream, when, who } from "./widgets.js";

/** @import { Host, View } from "./live.js" */
/** @import { Task } from "./types.js" */

// The call that made a task was decided before the task existed. A day covers that, and spares
// the gateway a search through all of its receipts.
const LOOK_BACK_MS = 24 * 3600 * 1000;

/** @type {Record<string, string>} */
const CAUSES = {
  owner: "its owner cancelled it",
  operator: "an operator cancelled it",
  revoked: "its caller was revoked",
  denied: "policy stopped allowing it",
  unattended: "its owner showed no valid credential for too long",
  undecided: "no decision could be had",
  barred: "its tool may not run as a task",
  expired: "its TTL ended",
  server: "the server cancelled it",
};

/** @param {Task} task */
const isRunning = ({ status }) => status === "working" || status === "input_required";

/**
 * Only its server knows whether an unfinished task still is, so that comes with its age.
 * @param {Task} task
 */
export function statusOf(task) {
  return [badge(task.status), isRunning(task) && [" ", h("span", { class: "muted nowrap" }, "as of ", at(task.status_at))]];
}

/** @param {Task} task */
function leaseRecord(task) {
  return facts([
    ...callerFacts(task),
    ["Task id", code(task.task)],
    ["Work", task.work],
    ["Began at replica", code(task.replica)],
    ["Parents", task.parents.length ? task.parents.map((parent) => h("div", {}, code(parent.id === null ? parent.class : `${parent.class}:${parent.id}`))) : "none"],
    ["Allowed actions", task.allowed_actions.join(", ")],
    ["Allowed classes", task.allowed_resource_classes.join(", ") || "none"],
    ["Allowed destinations", task.allowed_egress_destinations.join(", ") || "none"],
    ["Commit policy", words(task.commit_policy)],
    ["Disclosure policy", words(task.disclosure_policy)],
    ["Cancellation epoch", task.cancellation_epoch],
    ["Owner last seen", task.owner_seen_at && when(task.owner_seen_at)],
    ["Last invalidation", code(task.last_invalidation_event)],
    ["Authorization model", code(task.authorization_model_id)],
    ["Minimum revision", code(task.minimum_data_revision)],
    ["Request hash", code(task.request_hash)],
  ]);
}

/**
 * @param {Task} task
 * @param {Host} host
 */
function cancel(task, host) {
  const body = [
    h("p", {}, code(task.tool), " ", code(short(task.task)), " of ", plainWho(task), ", started at ", when(task.created_at)),
    h("p", {}, "The server is told to stop, and the result is withheld for good. The caller can start another task; to prevent that, revoke."),
  ];
  confirm({ title: "Cancel this task?", body, verb: "Cancel the task", danger: true }, async () => {
    await send("POST", `tasks/${task.task}/cancel`);
    toast("The task is cancelled.");
    host.refresh();
  });
}

/**
 * @param {string} id
 * @param {Host} host
 * @returns {View}
 */
export function task(id, host) {
  /** @type {Task | null | undefined} Null if there is none. */
  let record;
  /** @type {Feed | undefined} */
  let feed;
  let whole = false;

  async function load() {
    if (record === null) return;
    record = await find(`tasks/${id}`);
    if (!record) return;
    if (!feed) {
      feed = new Feed({ task: id, since: new Date(Date.parse(record.created_at) - LOOK_BACK_MS).toISOString() }, host.paint);
      host.paint();
    }
    await feed.newer(false);
  }

  function zoom() {
    whole = !whole;
    host.paint();
  }

  /** @param {Task} shown */
  function page(shown) {
    const rows = feed?.rows;
    const cancelled = rows?.find(({ event }) => event === "cancelled");
    return [
      heading(`${shown.tool ?? "Task"} ${short(id)}`,
        [statusOf(shown), " ", who(shown), " on ", upstream(shown.upstream, shown.mode === "observe"), ", started at ", when(shown.created_at)],
        may("manage") && [
          isRunning(shown) && button("Cancel task…", () => cancel(shown, host), { "data-key": "cancel" }),
          button("Revoke caller…", () => openRevoke(shown, host.refresh), { class: "risky" }),
        ]),
      coverage(feed?.coverage.replicas?.missing.length ? feed.coverage : shown),
      shown.status === "lost" && notice("warn", h("strong", {}, "Its server no longer knows this task. "), "It will not finish."),
      shown.cancel && notice("warn", h("strong", {}, "Cancelled at ", at(shown.cancel.at)),
        `: ${CAUSES[shown.cancel.cause] ?? words(shown.cancel.cause)}. Its result is withheld. Server: ${shown.cancel.server}. `,
        cancelled && may("audit") && button("Who did it?", () => openReceipt(cancelled.id, true), { class: "link" })),
      h("section", { class: "card stack", "data-key": "timeline" },
        h("header", { class: "heading" }, h("h2", {}, "Timeline"), button(whole ? "Fit to activity" : "Show the whole TTL", zoom, { class: "small" })),
        timeline(shown, rows ?? [], { whole, isRunning: isRunning(shown) }),
        rows?.length && feed?.next ? muted(`Only the newest ${rows.length} receipts are drawn. Search further back below.`) : null),
      h("section", { class: "stack", "data-key": "receipts" }, h("h2", {}, "Receipts"),
        !rows ? loading() : rows.length ? receiptTable(rows, { callers: false }) : empty("No receipts found", "They may be past their retention."),
        feed?.footer()),
      h("section", { class: "card stack record", "data-key": "record" }, h("h2", {}, "Lease record"), leaseRecord(shown)),
    ];
  }

  const gone = () => empty("No task has this id, or it has expired", h("a", { href: href("decisions", { task: id }) }, "Look for its receipts"));
  return { load, render: () => (record ? page(record) : record === null ? gone() : loading()) };
}
