// What observe mode let through and policy would have refused, by person and tool.

import { get } from "./api.js";
import { h } from "./dom.js";
import { exactField, filters } from "./filters.js";
import { count, number } from "./format.js";
import { Pages } from "./list.js";
import { coverage, notice, removedBefore, sentence } from "./notices.js";
import { openReceipt } from "./receipt.js";
import { aside, row, table } from "./table.js";
import { instant, views } from "./usage.js";
import { at, button, code, empty, heading, input, loading, muted, name, who } from "./widgets.js";

/** @import { Props } from "./dom.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Coverage, Refusal } from "./types.js" */

const FILTERS = ["principal", "tenant", "upstream", "tool", "exact"];

/** @param {Refusal} refusal */
function target({ kind, tool, upstream }) {
  const what = kind === "connect" ? "Connecting" : kind === "resource" ? "MCP resources" : h("strong", {}, name(tool));
  return [kind === "prompt" && [h("span", { class: "kind" }, "prompt"), " "], what, aside(`on ${upstream}`)];
}

/** @param {Refusal} refusal */
function cells(refusal) {
  const { calls, denied, held, withheld } = refusal;
  const parts = [denied && `${number(denied)} denied`, held && `${number(held)} held for approval`, withheld && `${number(withheld)} withheld`];
  return [
    refusal.principal ? who(refusal) : muted("names erased"),
    target(refusal),
    [h("strong", {}, number(calls)), aside(parts.filter(Boolean).join(", "))],
    refusal.why.map((why) => h("div", {}, sentence(why))),
    [button(at(refusal.last), () => openReceipt(refusal.receipt, true), { class: "link", "data-row": true, title: "The newest receipt" }), calls > 1 && aside("first ", at(refusal.first))],
  ];
}

/** @param {Refusal[]} all */
function total(all) {
  const people = new Set(all.map(({ issuer, tenant, principal }) => JSON.stringify([issuer, tenant, principal])));
  const calls = all.reduce((sum, own) => sum + own.calls, 0);
  return h("p", { class: "answer" }, h("strong", {}, count(calls, "call")), ` of ${count(people.size, "person", "people")} passed only because of observe mode. `,
    muted(code("leasegate policy suggest FOLDER"), " drafts a policy that allows what was observed."));
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function refusals(route, host) {
  const { query } = route;
  const [since, until] = [instant(query.from, "00:00"), instant(query.to, "24:00")];
  const pages = new Pages(host.paint);
  /** @type {(Coverage & { refusals: Refusal[], complete_since: string | null }) | undefined} */
  let answer;
  let readAt = 0;

  /** @type {(label: string, name: string, props?: Props) => Element} */
  const field = (label, name, props) => input(label, name, { value: query[name], ...props });

  /** @param {NonNullable<typeof answer>} shown */
  const body = (shown) => [
    coverage(shown),
    removedBefore(shown.complete_since, since),
    shown.refusals.length ? [
      total(shown.refusals),
      pages.render(shown.refusals, (page, first) => table(["Person", "Tool", "Calls", "Why", "Last"], page.map((own, index) => row(String(first + index), cells(own))))),
    ] : empty("No would-be refusals", "A call is counted here if it passed only because its upstream was in observe mode."),
  ];

  return {
    // It reads every receipt of the period and leaves one, so it is not repeated unasked.
    async load() {
      answer ??= await get("policy/refusals", { ...Object.fromEntries(FILTERS.map((filter) => [filter, query[filter]])), since, until });
      readAt ||= Date.now();
    },
    render: () => [
      heading("Usage", "What policy would have refused, by person and tool.", answer && muted("As of ", at(readAt), ". Search again to refresh."), views(route)),
      filters(route, [field("Principal", "principal"), field("Tool", "tool"), field("First day", "from", { type: "date" }), field("Last day", "to", { type: "date" })], {
        kept: ["show"],
        more: [field("Tenant", "tenant"), field("Upstream", "upstream"), exactField(route)],
      }),
      notice("info", "This search is itself on record, under your name."),
      answer ? body(answer) : loading(),
    ],
  };
}
