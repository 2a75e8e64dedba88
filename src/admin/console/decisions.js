// Decisions as they are made, and the search through past receipts.

import { may } from "./api.js";
import { h } from "./dom.js";
import { Feed } from "./feed.js";
import { checkbox, exactField, filters } from "./filters.js";
import { capital, words, ZONE } from "./format.js";
import { coverage, notice } from "./notices.js";
import { openReceipt, receiptIdIn } from "./receipt.js";
import { href } from "./route.js";
import { callTable, receiptTable } from "./rows.js";
import { isLook } from "./summary.js";
import { at, button, empty, heading, input, loading, muted, select } from "./widgets.js";

/** @import { Props } from "./dom.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */

/** A search by one of these leaves a receipt, so it is not repeated unasked. */
const AUDITED = ["principal", "resource", "agent", "session", "operator"];
const PASSED_ON = [...AUDITED, "tenant", "upstream", "tool", "event", "outcome", "reveal", "exact"];

/** @param {...string} values */
const choices = (...values) => ({ "": "Any", ...Object.fromEntries(values.map((value) => [value, capital(words(value))])) });
const OUTCOMES = choices("succeeded", "failed", "refused", "pending", "withheld", "cancelled", "running", "input_required", "unknown");
const VERDICTS = choices("allow", "deny", "retry", "cancel", "quarantine", "pending", "would_refuse");
const KINDS = { "": "Calls and events", tools: "Tool calls", events: "Events", looks: "Operators' looks", receipts: "Every receipt" };


/**
 * The time that Day, From and Until all allow. What is no time is passed on, for the gateway to refuse.
 * @param {Route["query"]} query
 */
function period({ day, since, until }) {
  /** @param {...(string | undefined)} locals */
  const instants = (...locals) => locals.flatMap((local) => (local ? (new Date(local).toJSON() ?? local) : [])).sort();
  return { since: instants(since, day && `${day}T00:00`).at(-1), until: instants(until, day && `${day}T24:00`).at(0) };
}

/**
 * The API's filters for those of the address.
 * @param {Route["query"]} query
 * @returns {Record<string, string | undefined>}
 */
function search(query) {
  const { verdict, show, outcome, task } = query;
  return {
    ...Object.fromEntries(PASSED_ON.map((name) => [name, query[name]])),
    ...(verdict === "would_refuse" ? { would_refuse: "true" } : { verdict }),
    ...period(query),
    task: task?.trim(),
    // Whoever asks about one call wants all that is folded under it.
    rows: outcome || (show !== "receipts" && !task) ? "calls" : undefined,
    method: show === "tools" ? "tools/call" : undefined,
    type: show === "events" || show === "looks" ? "event" : undefined,
  };
}

/**
 * Reading this page can itself write looks, which would crowd out the rest. Whoever asks about an
 * operator, an event or an id wants the looks too.
 * @param {Route["query"]} query
 */
const hidesLooks = ({ show, operator, event, task }) => (!show || show === "events") && !operator && !event && !task;

/** @param {Route} route */
function form(route) {
  const { query } = route;
  /** @type {(label: string, name: string, props?: Props) => Element} */
  const field = (label, name, props) => input(label, name, { value: query[name], ...props });
  return filters(route, [
    may("audit") && [field("Principal", "principal"), field("Resource", "resource", { placeholder: "class:id" })],
    select("Show", "show", KINDS, query.show),
    select("Outcome", "outcome", OUTCOMES, query.outcome),
    field("Day", "day", { type: "date", title: `In ${ZONE}` }),
    field("Receipt id", "receipt"),
    may("audit") && checkbox("Show names", "reveal", route),
  ], {
    more: [
      may("audit") && [field("Agent", "agent"), field("Session", "session"), field("Operator", "operator")],
      field("Tenant", "tenant"),
      field("Upstream", "upstream"),
      field("Tool", "tool"),
      select("Verdict", "verdict", VERDICTS, query.verdict),
      field("Event", "event", { placeholder: "policy_changed" }),
      field("Task, call or approval id", "task"),
      field("From", "since", { type: "datetime-local" }),
      field("Until", "until", { type: "datetime-local" }),
      exactField(route),
    ],
  });
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function decisions(route, host) {
  const { receipt, ...query } = route.query;
  const asked = search(query);
  const feed = new Feed(asked, host.paint, (own) => (isLook(own) ? !hidesLooks(query) : query.show !== "looks"));
  const reveal = "reveal" in query;
  const calls = callTable(feed, reveal, host.paint);
  const isAudited = AUDITED.some((name) => name in query);
  const isImpossible = Date.parse(asked.since ?? "") >= Date.parse(asked.until ?? "");
  const isFixed = isAudited || isImpossible || Date.parse(asked.until ?? "") < Date.now();
  let live = !isFixed;
  if (receipt) openReceipt(receiptIdIn(receipt));

  function toggle() {
    live = !live;
    host.paint();
    host.refresh();
  }

  function nothing() {
    if (feed.next) return empty("Nothing found so far", "Older receipts have not been searched yet.");
    if (Object.keys(query).every((name) => name === "reveal")) return empty("No decisions yet", "They appear here as soon as an agent calls through the gateway.");
    const advice = query.resource?.includes(":") === false ? "Write a resource with its class, as in document:payroll. " : "Names must match exactly. ";
    return empty("No receipt matches", advice, h("a", { href: href("decisions") }, "Clear the filters"));
  }

  function body() {
    if (isImpossible) return empty("These times leave nothing to search", "A receipt must be on the Day, after From and before Until.");
    if (!feed.rows) return loading();
    return !feed.rows.length ? nothing() : asked.rows ? calls() : receiptTable(feed.rows, { reveal });
  }

  const asOf = () => feed.readAt > 0 && ["As of ", at(feed.readAt), ". "];
  return {
    async load() {
      if (isImpossible || (!live && feed.rows)) return;
      // Rows that someone is reading are not taken away; the feed pauses instead.
      const isReading = document.querySelector("tbody:focus-within, dialog[open]") !== null;
      if (!(await feed.newer(isReading))) live = false;
    },
    open: (id) => openReceipt(id),
    render: () => [
      heading("Decisions", `${asked.rows ? "One row for each call and each event" : "Every verdict and event"}, newest first. Open one to see why.`,
        isFixed ? muted(asOf(), "Search again to refresh.") : [
          h("span", { class: live ? "pulse on" : "pulse" }, live ? "Live" : ["Paused. ", asOf()]),
          button(live ? "Pause" : "Resume", toggle),
        ]),
      form({ ...route, query }),
      may("audit") && (isAudited || reveal) && notice("info", "This search is itself on record, under your name. ",
        query.resource && h("a", { href: href("usage", { by: "principal", resource: query.resource }) }, "List each person once")),
      coverage(feed.coverage),
      body(),
      feed.footer(() => (live = false)),
      hidesLooks(query) && h("p", { class: "footnote" }, "Operators' searches, reviews of access and looks at names are ",
        h("a", { href: href("decisions", { ...query, show: "looks" }) }, "listed apart"), "."),
    ],
  };
}
