// The gateway's own keys: the list, and one key's card.

import { find, may, session } from "./api.js";
import { openCard } from "./card.js";
import { h } from "./dom.js";
import { filters, nothingMatches, searchField } from "./filters.js";
import { short } from "./format.js";
import { openRevokeKey, openRotate, openUpdate } from "./keychanges.js";
import { endOf, grantFacts } from "./keyfields.js";
import { openImport } from "./keyimport.js";
import { openNewKey } from "./keynew.js";
import { List } from "./list.js";
import { notice } from "./notices.js";
import { href } from "./route.js";
import { aside } from "./table.js";
import { at, badge, button, code, empty, facts, heading, input, muted, name, plainWho, select, stamp, tags, when, who } from "./widgets.js";

/** @import { Card } from "./card.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Key } from "./types.js" */

const STATUSES = { "": "Any", active: "Active", expired: "Expired", revoked: "Revoked" };
const UNUSED = { "": "Any", "1d": "Not for a day", "7d": "Not for 7 days", "30d": "Not for 30 days", "90d": "Not for 90 days" };
const ENDING = { "": "Any", "1d": "Within a day", "7d": "Within 7 days", "14d": "Within 14 days", "30d": "Within 30 days" };
const FILTERS = ["status", "unused_for", "expires_within", "principal", "tenant", "agent", "group"];

/**
 * A key that is older than the record of uses may have been used before it.
 * @param {Key} key
 * @param {string | null | undefined} since
 */
function unused({ created_at }, since) {
  const isKnown = since && created_at && Date.parse(created_at) >= Date.parse(since);
  return muted(isKnown ? "never" : since ? ["not since ", at(since)] : "none on record");
}

/** @param {Key} key */
function overlap({ status, previous_expires_at, previous_last_used_at }) {
  return status === "active" && previous_expires_at && notice(previous_last_used_at ? "warn" : "info", "The old secret works until ", when(previous_expires_at), ". ",
    previous_last_used_at ? ["A client last used it at ", when(previous_last_used_at), "."] : "No use of it is on record since the rotation.");
}

/**
 * @param {Key} key
 * @param {Card<Key>} card
 * @param {Host} host
 */
function actions(key, card, host) {
  /** @param {Key} now */
  const changed = (now) => {
    card.changed(now);
    host.refresh();
  };
  const limits = session.me?.key_limits;
  const hasMore = limits && (key.groups.some((own) => !limits.groups.includes(own)) || key.scopes.some((own) => !limits.scopes.includes(own)));
  return h("div", { class: "ruling actions" },
    hasMore && notice("info", "It has groups or scopes that you were not given, so you cannot rotate it, extend it or add to it."),
    !hasMore && button("Rotate…", () => openRotate(key, changed)),
    button("Change…", () => openUpdate(key, changed)),
    button("Revoke key…", () => openRevokeKey(key, changed), { class: "risky" }));
}

/**
 * @param {Key} key
 * @param {string | null | undefined} usesSince
 */
function details(key, usesSince) {
  return [
    h("header", { class: "spread" }, h("h3", { class: "title" }, who(key)), badge(key.status)),
    overlap(key),
    key.status === "revoked" && !key.ended && notice("warn", "It works again once the revocation of its caller is lifted. ", h("a", { href: href("revocations") }, "See the revocations")),
    facts([
      ["Purpose", name(key.purpose)],
      ...grantFacts(key),
      ["Last use", key.last_used_at ? when(key.last_used_at) : unused(key, usesSince)],
      ["Made", key.created_at && [when(key.created_at), key.created_by && [" by ", name(key.created_by)]]],
      ["Rotated", key.rotated_at && when(key.rotated_at)],
      ["Rotated by", key.rotated_by.length > 0 && key.rotated_by.map((own, index) => [index > 0 && ", ", name(own)])],
      ["Changed", key.updated_at && when(key.updated_at)],
      ["Key id", code(key.id)],
    ]),
    h("p", { class: "actions links" },
      may("audit") && [h("a", { href: href("access", { key: key.id }) }, "What it can do"), h("a", { href: href("decisions", { session: key.id }) }, "What it has done")],
      h("a", { href: href("decisions", { task: key.id }) }, "Its history"),
    ),
  ];
}

/** @param {Route} route */
function form(route) {
  const { query } = route;
  /** @type {(label: string, name: string) => Element} */
  const field = (label, name) => input(label, name, { value: query[name] });
  /** @type {(label: string, name: string, options: Record<string, string>) => Element} */
  const choice = (label, name, options) => select(label, name, { ...options, ...(query[name] && !(query[name] in options) && { [query[name]]: query[name] }) }, query[name]);
  return filters(route, [searchField(route, "Id, name or group"), choice("Status", "status", STATUSES), choice("Used", "unused_for", UNUSED), choice("Ending", "expires_within", ENDING)], {
    more: [field("Principal", "principal"), !session.me?.tenant && field("Tenant", "tenant"), field("Agent", "agent"), field("Group", "group")],
  });
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function keys(route, host) {
  const { query } = route;
  /** @type {List<Key>} */
  const list = new List("keys", { ...Object.fromEntries(FILTERS.map((filter) => [filter, query[filter]])), search: query.search?.trim(), order: "newest" }, host);

  /** @param {Key} key */
  const cells = (key) => [
    [h("a", { href: href(`keys/${key.id}`, query), "data-row": true }, plainWho(key)), key.purpose && aside(name(key.purpose)),
      aside(code(short(key.id)), may("audit") && !key.ended && [" ", h("a", { href: href("access", { key: key.id }) }, "What it can do")])],
    [tags(key.groups), key.scopes.length > 0 && aside("scopes ", tags(key.scopes))],
    [badge(key.status), key.status === "active" && key.previous_expires_at && aside("old secret until ", at(key.previous_expires_at))],
    key.last_used_at ? stamp(key.last_used_at) : unused(key, list.answer.uses_since),
    endOf(key.expires_at),
  ];

  const columns = ["Key", "Groups", "Status", "Last use", "Ends"];
  const nothing = () => (Object.keys(query).length ? nothingMatches(route) : empty("No keys", "A key lets a person's or a service's MCP client call through the gateway."));
  return {
    load: () => list.load(),
    open(id) {
      const source = { title: "Key", missing: "No key has this id.", load: () => /** @type {Promise<Key | null>} */ (find(`keys/${id}`)) };
      openCard(route, source, (key, card) => [details(key, list.answer.uses_since), may("manage") && !key.ended && actions(key, card, host)]);
    },
    render: () => [
      heading("Keys", `The gateway's own keys, newest first. ${may("manage") ? "Open one to rotate, change or revoke it." : ""}`,
        may("manage") && [button("Import…", () => openImport(host), { "data-key": "import" }), button("New key…", () => openNewKey(host), { class: "primary" })]),
      form(route),
      list.render(columns, cells, nothing()),
      h("p", { class: "footnote" }, "A last use can show up to a minute late."),
    ],
  };
}
