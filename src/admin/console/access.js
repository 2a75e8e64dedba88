// What a person can do now, and who can use a resource or a tool.

import { get, may, session } from "./api.js";
import { ruleFigure } from "./changes.js";
import { Dialog } from "./dialog.js";
import { h } from "./dom.js";
import { exactField, filters } from "./filters.js";
import { number, short, words } from "./format.js";
import { PAGE_LENGTH, pager } from "./list.js";
import { coverage, notice, sentence } from "./notices.js";
import { href } from "./route.js";
import { aside, row, table } from "./table.js";
import { at, badge, button, code, empty, heading, input, loading, muted, name, observeTag, plainWho, select, tags, upstream, when, who } from "./widgets.js";

/** @import { Props } from "./dom.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Access, AccessPage, Rule } from "./types.js" */

/** @typedef {Omit<AccessPage, "rules"> & { rules: Map<string, Rule>, at: number }} Answer The pages so far, as one. */

const FILTERS = ["principal", "key", "resource", "action", "upstream", "tool", "group", "tenant", "issuer"];
const ROWS_AT_ONCE = 1000;
const ACTIONS = { "": "Any", read: "Read", write: "Write", publish: "Publish", disclose: "See results" };
const WOULD_BE = { deny: "would deny", approval: "would wait", depends: "would depend" };

/** @type {Record<string, string>} */
const DEPENDENCIES = {
  resource: "which resource the call names",
  facts: "the call's arguments",
  name: "which tool it is",
  recent_reads: "what they have read lately",
  annotations: "whether the server calls it read-only",
  engine: "the outside policy engine",
  token: "their token, which has not been seen",
};

/**
 * An address that names no person but something else asks who.
 * @param {Route["query"]} query
 */
const asksWho = (query) => !query.principal && !query.key && (query.ask ? query.ask === "who" : FILTERS.some((filter) => query[filter]));

/**
 * @param {Route} route
 * @param {boolean} isWho
 */
function form(route, isWho) {
  const { query } = route;
  /** @type {(label: string, name: string, props?: Props) => Element} */
  const field = (label, name, props) => input(label, name, { value: query[name], ...props });
  const about = [field("Resource", "resource", { placeholder: "class:id" }), select("Action", "action", ACTIONS, query.action), field("Tool", "tool"), field("Upstream", "upstream")];
  const tenant = !session.me?.tenant && field("Tenant", "tenant");
  const rare = [field("Group", "group"), field("Issuer", "issuer"), exactField(route)];
  const asking = { ...route, query: { ...query, ask: isWho ? "who" : "what" } };
  return isWho
    ? filters(asking, about, { kept: ["ask"], more: [tenant, rare] })
    : filters(asking, [field("Principal", "principal"), tenant], { kept: ["ask"], more: [field("Key id", "key"), about, rare] });
}

/** @param {Access} own */
function verdict({ verdict, depends_on, would_be, mode, resources = [], except_resources = [], cannot_connect }) {
  return [
    badge(verdict),
    would_be && [" ", observeTag(WOULD_BE[would_be])],
    mode === "public" && muted(" public"),
    depends_on.length > 0 && aside("on ", depends_on.map((what) => DEPENDENCIES[what] ?? words(what)).join(", and on ")),
    resources.length > 0 && aside("for ", tags(resources)),
    except_resources.length > 0 && aside("except ", tags(except_resources)),
    cannot_connect && aside("only in an open session, or without one, since connecting is denied"),
  ];
}

/** @param {Access} own */
function target({ kind, tool, is_pattern, except = [], tools = [], tool_count = 0 }) {
  if (kind === "upstream") return "Connecting";
  if (kind === "resource") return "MCP resources";
  const label = kind !== "tool" && [h("span", { class: "kind" }, kind), " "];
  const denied = except.length > 0 && aside("except ", tags(except));
  if (tool === null) return [label, tags(tools), tool_count > tools.length && muted(`and ${number(tool_count - tools.length)} more`), denied];
  return [label, h("strong", {}, name(tool)), is_pattern && aside(tool === "*" ? `any other ${kind}` : `any ${kind} with such a name`), denied];
}

/** @param {Access} own */
function credential({ credential, key, issuer, seen_at, groups, purpose }) {
  if (credential === "unseen") return muted("Named in policy. No token has been seen.");
  return [
    key ? h("a", { href: href(`keys/${key}`) }, "Key ", code(short(key))) : ["Token of ", name(issuer)],
    purpose && muted(" for ", name(purpose)),
    aside(groups.length ? ["groups ", tags(groups)] : "no groups ", seen_at && ["as last seen at ", when(seen_at)]),
  ];
}

/**
 * @param {Access} own
 * @param {Answer} answer
 */
function rules(own, answer) {
  const open = () => new Dialog(own.rules.length === 1 ? "The rule" : "The rules", () => {
    const found = own.rules.flatMap((id) => answer.rules.get(id) ?? []);
    return [found.map((rule) => ruleFigure(rule)), found.some(({ text }) => !text) && notice("info", "Only an auditor of all tenants can see the text of policies.")];
  }, "wide").open();
  return own.rules.length > 0 && button(own.rules.map((id, index) => [index > 0 && ", ", code(id)]), open, { class: "link rule", "data-row": true });
}

/**
 * One table for each of a person's credentials.
 * @param {Access[]} page
 * @param {Answer} answer
 */
function byCredential(page, answer) {
  /** @type {Map<string, { holder: Access, rows: Access[] }>} */
  const credentials = new Map();
  for (const own of page) {
    const id = JSON.stringify([own.credential, own.key, own.issuer, own.principal, own.tenant, own.agent, own.purpose, own.groups]);
    const known = credentials.get(id) ?? { holder: own, rows: [] };
    known.rows.push(own);
    credentials.set(id, known);
  }
  return [...credentials].map(([id, { holder, rows }]) => h("section", { class: "stack credential", "data-key": id },
    h("header", {}, h("h2", {}, plainWho(holder)), h("div", {}, credential(holder))),
    table(["Tool", "Upstream", "Action", "Verdict", "Rule"], rows.map((own, index) =>
      row(String(index), [target(own), upstream(own.upstream, own.mode === "observe"), own.action, verdict(own), rules(own, answer)])))));
}

/**
 * @param {Access[]} page
 * @param {Answer} answer
 */
function byPerson(page, answer) {
  return table(["Person", "Credential", "Action", "Verdict", "Rule"], page.map((own, index) =>
    row(String(index), [who(own), credential(own), [h("strong", {}, own.action), " on ", upstream(own.upstream, own.mode === "observe"), h("div", {}, target(own))], verdict(own), rules(own, answer)])));
}

/**
 * @param {Answer | undefined} before
 * @param {AccessPage} page
 * @returns {Answer}
 */
function joined(before, page) {
  /** @param {"notes" | "gaps"} part */
  const both = (part) => [...new Set([...(before?.[part] ?? []), ...page[part]])];
  const rules = new Map([...(before?.rules ?? []), ...Object.entries(page.rules)]);
  return { ...page, access: (before?.access ?? []).concat(page.access), rules, notes: both("notes"), gaps: both("gaps"), at: before?.at ?? Date.now() };
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function access(route, host) {
  const { query } = route;
  const isWho = asksWho(query);
  const isAsked = may("audit") && (isWho ? FILTERS : ["principal", "key"]).some((filter) => query[filter]);
  const question = { ...Object.fromEntries([...FILTERS, "exact"].map((filter) => [filter, query[filter]])), kind: "all", by: isWho ? "principal" : "tool", limit: String(ROWS_AT_ONCE) };
  /** @type {Answer | undefined} */
  let answer;
  let first = 0;

  const isShort = () => !answer || (answer.next !== null && answer.access.length <= first + PAGE_LENGTH);

  // Each question leaves a receipt, so only what the page still lacks is asked for.
  async function load() {
    while (isAsked && isShort()) answer = joined(answer, await get("access", { ...question, after: answer?.next }));
  }

  /** @param {Answer} shown */
  function found(shown) {
    const { access: rows, next } = shown;
    const page = rows.slice(first, first + PAGE_LENGTH);
    /** @param {number} to */
    const turn = (to) => to >= 0 && to < rows.length && (() => {
      first = to;
      host.paint();
      host.refresh();
    });
    return [
      pager({ first, length: page.length, total: next ? undefined : rows.length }, { previous: turn(first - PAGE_LENGTH), next: turn(first + PAGE_LENGTH) }),
      (isWho ? byPerson : byCredential)(page, shown),
    ];
  }

  /** @param {Answer} shown */
  function body(shown) {
    const { access: rows, next, notes, gaps, resources } = shown;
    const nothing = () => empty(gaps.length ? "Nothing found" : isWho ? "Nobody can" : "Nothing is allowed", "What policy denies has no row. Names must match exactly.");
    return [
      coverage(shown),
      notes.map((note) => notice("info", sentence(note))),
      resources.some((own) => own !== query.resource) && notice("info", "Policy sees this resource as ", resources.map((own, index) => [index > 0 && " or ", code(own)]), "."),
      rows.length ? found(shown) : next ? loading() : nothing(),
      h("p", { class: "footnote" }, "This question is on record, under your name. The holder of a token is judged by their groups as last seen, and may have others now. ",
        query.resource && h("a", { href: href("usage", { by: "principal", resource: resources[0] ?? query.resource }) }, "Who has used this resource?")),
    ];
  }

  const prompt = () => (isWho
    ? empty("Name a resource or a tool", "Write a resource with its class, as in document:payroll.")
    : empty("Name a person", "Each of their keys and tokens is put to the policy in force, for every tool."));
  const views = () => h("div", { class: "tabs" }, Object.entries({ what: "What can a person do?", who: "Who can do this?" }).map(([ask, label]) =>
    h("a", { href: href("access", { ask }), "aria-current": isWho === (ask === "who") && "true" }, label)));
  return {
    load,
    render: () => (may("audit") ? [
      heading("Access", ["What policy allows now. ", answer && ["As of ", at(answer.at), ". Search again to refresh."]], views()),
      h("div", { "data-key": String(isWho) }, form(route, isWho)),
      !isAsked ? prompt() : answer ? body(answer) : loading(),
    ] : [heading("Access", "What policy allows now."), empty("This page is for auditors", "Ask for the role auditor to see who can do what.")]),
  };
}
