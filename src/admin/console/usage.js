// How much each person, tenant, agent, upstream and tool calls, and who has read a resource.

import { get, may } from "./api.js";
import { h } from "./dom.js";
import { exactField, filters } from "./filters.js";
import { capital, number } from "./format.js";
import { Pages } from "./list.js";
import { coverage, notice, removedBefore } from "./notices.js";
import { PARTS, plot } from "./plot.js";
import { href } from "./route.js";
import { row, table } from "./table.js";
import { accessOf, at, code, empty, heading, input, loading, looksOdd, muted, name, tabs, when } from "./widgets.js";

/** @import { Props } from "./dom.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Usage, UsageAnswer } from "./types.js" */

const GROUPS = { principal: "Person", tenant: "Tenant", agent: "Agent", upstream: "Upstream", tool: "Tool", day: "Day" };
const AUDITED = ["principal", "agent", "resource"];
const FILTERS = [...AUDITED, "tenant", "upstream", "tool", "exact"];
const MOST_ROWS = 10_000;

/** @typedef {keyof typeof GROUPS} Group */

/** @type {(day: string | undefined, time: string) => string | undefined} */
export const instant = (day, time) => day && (new Date(`${day}T${time}Z`).toJSON() ?? day);

/**
 * The other view keeps the filters that both have.
 * @param {Route} route
 */
export function views({ page, query }) {
  const shared = Object.entries(query).filter(([part]) => ["show", "from", "to", "principal", "tenant", "upstream", "tool", "exact"].includes(part));
  return may("audit") && tabs({ page, id: undefined, query: Object.fromEntries(shared) }, "show", { "": "Calls", refusals: "Would-be refusals" });
}

/** @param {Route} route */
function form(route) {
  /** @type {(label: string, name: string, props?: Props) => Element} */
  const field = (label, name, props) => input(label, name, { value: route.query[name], ...props });
  return filters(route, [
    may("audit") && field("Who read this?", "resource", { placeholder: "document:payroll" }),
    field("First day", "from", { type: "date" }),
    field("Last day", "to", { type: "date" }),
  ], {
    kept: route.query.resource ? ["by"] : [],
    more: [may("audit") && [field("Principal", "principal"), field("Agent", "agent")], field("Tenant", "tenant"), field("Upstream", "upstream"), field("Tool", "tool"), exactField(route)],
  });
}

/** @param {Usage[]} days */
function totals(days) {
  /** @type {(label: string, part: "calls" | "reads" | "allowed" | "pending" | "refused", tone?: string) => Element} */
  const tile = (label, part, tone) => h("div", { class: tone }, h("dt", {}, label), h("dd", {}, number(days.reduce((sum, own) => sum + own[part], 0))));
  return h("dl", { class: "totals" }, tile("Tool calls", "calls"), tile("Reads", "reads"), PARTS.map(({ part, tone }) => tile(capital(part), part, tone)));
}

/**
 * @param {string} resource
 * @param {UsageAnswer} people
 */
function readers(resource, { usage, total }) {
  /** @param {number} length */
  const persons = (length) => `${total > usage.length ? "At least " : ""}${number(length)} ${length === 1 ? "person" : "people"}`;
  const allowed = usage.filter((own) => own.allowed > 0).length;
  return h("p", { class: "answer" }, h("strong", {}, persons(allowed)), " had a call on ", code(resource), " allowed. ",
    usage.length > allowed && `${persons(usage.length - allowed)} tried and had none allowed. `,
    muted("A call that named no single resource is recorded against its class, ", code(resource.split(":")[0]), ". ",
      h("a", { href: href("access", { resource }) }, "Who can use it now?")));
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function usage(route, host) {
  const { query } = route;
  const groups = Object.fromEntries(Object.entries(GROUPS).filter(([group]) => may("audit") || !AUDITED.includes(group)));
  const by = /** @type {Group} */ (query.by && Object.hasOwn(groups, query.by) ? query.by : query.resource ? "principal" : "tool");
  const narrowed = Object.fromEntries(FILTERS.flatMap((filter) => (query[filter] ? [[filter, query[filter]]] : [])));
  const [since, until] = [instant(query.from, "00:00"), instant(query.to, "24:00")];
  /** @type {{ days: UsageAnswer, rows: UsageAnswer, at: number } | undefined} */
  let loaded;
  const pages = new Pages(host.paint);

  // Counting reads every receipt of the period, so it is not repeated unasked.
  async function load() {
    if (loaded) return;
    /** @type {(group: Group) => Promise<UsageAnswer>} */
    const ask = (group) => get("usage", { ...narrowed, since, until, by: group, limit: String(MOST_ROWS) });
    const [days, rows] = await Promise.all([ask("day"), by === "day" ? undefined : ask(by)]);
    loaded = { days, rows: rows ?? days, at: Date.now() };
  }

  /** @param {Usage} own */
  function label(own) {
    const value = own[by];
    if (!value) return muted(own.erased ? "names erased" : "none");
    const parent = by === "tool" ? "upstream" : "tenant";
    const context = by !== parent && own[parent];
    const [from, to] = by === "day" ? [instant(value, "00:00"), instant(value, "24:00")] : [since, until];
    /** @param {string} time */
    const local = (time) => new Date(Date.parse(time) - new Date(time).getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
    const calls = {
      ...narrowed, ...(context && { [parent]: context }), ...(by !== "day" && { [by]: value }), ...(from && { since: local(from) }), ...(to && { until: local(to) }),
      ...(query.resource && { reveal: "true" }), ...(looksOdd(value) && { exact: "true" }),
    };
    return [h("a", { href: href("decisions", calls), "data-row": true, title: "These calls" }, h("strong", {}, name(value))), context && muted(" ", name(context)),
      by === "principal" && [" ", h("a", { class: "small", href: accessOf(own), title: "What can they do?" }, "Access")]];
  }

  /** @param {UsageAnswer} answer */
  function breakdown({ usage: rows, total }) {
    const most = Math.max(1, ...rows.map(({ calls }) => calls));
    /** @param {Usage} own */
    const meter = ({ calls }) => h("svg", { class: "meter", "aria-hidden": "true" }, h("rect", { width: `${Math.max(1, (100 * calls) / most)}%`, height: "100%", rx: 2 }));
    return [
      total > rows.length && notice("warn", h("strong", {}, "Incomplete. "), `Only the ${number(rows.length)} with the most calls are listed. Narrow the filters to see the others.`),
      pages.render(rows, (page, first) => table([GROUPS[by], "Calls", "Reads", "Allowed", "Pending", "Refused", "First", "Last"], page.map((own, index) =>
        row(String(first + index), [label(own), [meter(own), number(own.calls)], ...[own.reads, ...PARTS.map(({ part }) => own[part])].map((amount) => (amount ? number(amount) : muted("0"))), at(own.first), at(own.last)])), "figures"), total),
    ];
  }

  /** @param {NonNullable<typeof loaded>} shown */
  function body({ days, rows }) {
    const missing = [...new Set([days, rows].flatMap(({ replicas }) => replicas.missing))];
    const { oldest, complete_since } = rows;
    const isWho = Boolean(query.resource) && by === "principal";
    const byDay = days.usage.length > 0 && h("section", { class: "card stack", "aria-label": "Calls by day" }, totals(days.usage), plot(days.usage));
    return [
      coverage({ replicas: { missing, searched: rows.replicas.searched.filter((own) => !missing.includes(own)) } }),
      removedBefore(complete_since, since),
      isWho && readers(query.resource ?? "", rows),
      days.usage.length === 0 ? empty("No calls", query.resource?.includes(":") === false ? "Write a resource with its class, as in document:payroll." : "Names must match exactly.") : [
        !isWho && byDay,
        h("header", { class: "spread wrap", "data-key": "groups" }, h("h2", {}, `By ${GROUPS[by].toLowerCase()}`), tabs({ ...route, query: { ...query, by } }, "by", groups)),
        breakdown(rows),
        isWho && byDay,
      ],
      h("p", { class: "footnote" }, "A read is one of an MCP resource or a prompt. Days are in UTC. ", oldest && ["The oldest receipt is from ", when(oldest), "."]),
    ];
  }

  return {
    load,
    render: () => [
      heading("Usage", "Calls at every replica, counted from the receipts.", loaded && muted("As of ", at(loaded.at), ". Search again to refresh."), views(route)),
      form(route),
      (AUDITED.includes(by) || AUDITED.some((filter) => filter in query)) && may("audit") && notice("info", "This search is itself on record, under your name."),
      loaded ? body(loaded) : loading(),
    ],
  };
}
