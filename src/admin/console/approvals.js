// The queue of calls that wait for a person, and the ruling on one of them.

import { find, may, send } from "./api.js";
import { openCard } from "./card.js";
import { h, withFields } from "./dom.js";
import { filters, nothingMatches, searchField } from "./filters.js";
import { capital, count, short, size } from "./format.js";
import { List } from "./list.js";
import { failure, notice, sentence } from "./notices.js";
import { payload } from "./payload.js";
import { checkedReason, decided, reasonField } from "./reason.js";
import { href } from "./route.js";
import { aside } from "./table.js";
import { badge, briefCallerFacts, code, empty, facts, heading, muted, name, pairs, select, stamp, tabs, upstream, when, who } from "./widgets.js";

/** @import { Card } from "./card.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Approval } from "./types.js" */

/** @type {Map<string, Record<string, string>>} Each request's form outlasts its card, with every field. */
const drafts = new Map();

const BARS = { own_call: "Your own call", own_key: "You issued its key", other_upstream: "Not your upstream" };

/** @param {Approval} request */
const isOpen = ({ status }) => status === "pending" || status === "approved";

/** @param {Approval} request */
function decisionOf({ decision, decided_by, decided_at, reason }) {
  return decision && decided(capital(decision), { by: decided_by, at: decided_at, reason });
}

/** @param {Approval} request */
function argumentsOf(request) {
  const { view } = request;
  if (request.barred === "other_upstream" && isOpen(request)) return null;
  if (!view) return notice("info", isOpen(request) ? "Only an approver can see the arguments." : "The arguments are not kept once a request is over.");
  return [
    h("h3", {}, "Arguments ", muted(size(view.bytes))),
    view.redacted && notice("warn", h("strong", {}, "Secrets are redacted. "), "Each is marked below. All else is shown."),
    payload("Arguments", view.arguments, view),
    view.other_params !== undefined && [h("h3", {}, "Also sent to the server"), payload("Other parameters", view.other_params, view)],
    view.recently_read.length > 0 && notice("info", "This caller has recently read: ", view.recently_read.map((own) => [code(own), " "])),
  ];
}

/**
 * @param {Approval} request
 * @param {Card<Approval>} card
 * @param {Host} host
 */
function ruling({ id, status, barred, obstacle }, { action, changed }, host) {
  if (barred === "other_upstream") return notice("info", h("strong", {}, "You cannot decide it, or see its arguments. "), obstacle && sentence(obstacle));
  const draft = drafts.get(id) ?? {};
  const onsubmit = withFields(({ ruling, reason: typed, uses, expires_in }) => action.run(async () => {
    const reason = checkedReason(typed, { required: true });
    const approves = ruling === "approve";
    changed(await send("POST", `approvals/${id}/${approves ? "approve" : "deny"}`, approves ? { reason, uses: Number(uses), expires_in } : { reason }));
    drafts.delete(id);
    host.refresh();
  }));
  const keep = withFields((fields) => drafts.set(id, fields));
  const isOver = status !== "pending";
  return h("form", { class: "ruling stack", onsubmit, oninput: keep, onchange: keep },
    isOver && notice("warn", `This request is no longer pending: it is ${status}.`),
    !isOver && obstacle && notice("info", h("strong", {}, "You cannot approve it. "), sentence(obstacle)),
    reasonField({ required: true, draft: draft.reason }),
    failure(action.error),
    h("div", { class: "fields" },
      select("Uses", "uses", { 1: "1", 2: "2", 3: "3" }, draft.uses),
      select("Valid for", "expires_in", { "5m": "5 minutes", "15m": "15 minutes", "30m": "30 minutes", "60m": "60 minutes" }, draft.expires_in ?? "15m"),
      h("div", { class: "actions" },
        h("button", { class: "primary", name: "ruling", value: "approve", disabled: isOver || Boolean(barred), ...action.props }, "Approve"),
        h("button", { class: "risky", name: "ruling", value: "deny", disabled: isOver, ...action.props }, "Deny"))),
  );
}

/**
 * @param {Approval} request
 * @param {Card<Approval>} card
 * @param {Host} host
 */
function details(request, card, host) {
  return [
    h("header", { class: "spread" }, h("h3", { class: "title" }, name(request.name), " ", muted(`${request.kind} on `, upstream(request.upstream))), badge(request.status)),
    h("div", { class: "stack", "data-key": "decision", role: "status" }, decisionOf(request)),
    facts([
      ...briefCallerFacts(request),
      ["Effect", request.effect],
      ["Asked", when(request.created_at)],
      ["Expires", isOpen(request) && when(request.expires_at)],
      ["Left", request.status === "approved" && count(request.uses_left, "use")],
      ["Request id", [code(request.id), " ", h("a", { href: href("decisions", { task: request.id }) }, "Its receipts")]],
    ]),
    h("div", { class: "stack", "data-key": "arguments" }, argumentsOf(request)),
    may("approve") && (request.status === "pending" || drafts.has(request.id)) && ruling(request, card, host),
  ];
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function approvals(route, host) {
  const { all, search } = route.query;
  /** @type {List<Approval>} */
  const list = new List("approvals", { search: search?.trim(), ...(all ? { order: "newest" } : { status: "pending" }) }, host);

  /** @param {Approval} request */
  const cells = (request) => [
    [h("a", { href: href(`approvals/${request.id}`, route.query), "data-row": true }, h("strong", {}, name(request.name)), " ", code(short(request.id))),
      aside("on ", upstream(request.upstream)), may("approve") && request.status === "pending" && request.barred && aside(BARS[request.barred])],
    who(request),
    request.summary.length > 0 && [pairs(request.summary.map((own) => [own.name, own.value])), request.summary_omits > 0 && muted(` and ${request.summary_omits} more`)],
    stamp(request.created_at),
    all ? [badge(request.status), decisionOf(request)] : stamp(request.expires_at),
  ];

  const nothing = () => (search ? nothingMatches(route) : empty(all ? "No requests" : "Nothing is waiting", "A call appears here when its tool or a policy asks for a person's approval."));
  return {
    load: () => list.load(),
    open(id) {
      const source = { title: "Request for approval", missing: "Requests that are over are listed for a day.", load: () => /** @type {Promise<Approval | null>} */ (find(`approvals/${id}`)) };
      openCard(route, source, (request, card) => details(request, card, host));
    },
    render: () => [
      heading("Approvals", "An approval is for one caller and one exact request.", tabs(route, "all", { "": "Waiting", true: "All" })),
      filters(route, searchField(route, "Id, name, tool or argument"), { kept: ["all"] }),
      list.render(["Request", "Caller", "Arguments", "Asked", all ? "Status" : "Expires"], cells, nothing()),
    ],
  };
}
