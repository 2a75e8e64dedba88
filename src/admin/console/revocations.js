// The revocations in force, and lifting one.

import { may, send, withQuery } from "./api.js";
import { confirm, toast } from "./dialog.js";
import { h } from "./dom.js";
import { filters, nothingMatches, searchField } from "./filters.js";
import { capital, short, words } from "./format.js";
import { List } from "./list.js";
import { checkedReason, decided, reasonField } from "./reason.js";
import { openRevoke } from "./revoke.js";
import { href } from "./route.js";
import { aside } from "./table.js";
import { badge, button, code, describeSubject, empty, heading, muted, person } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Revocation } from "./types.js" */

/**
 * @param {Revocation} revocation
 * @param {Child} [principal]
 */
function scope({ subject, resource, min_revision }, principal) {
  return [describeSubject(subject, principal), resource && [" ", code(resource)], typeof min_revision === "number" && [" needs revision ", code(String(min_revision))]];
}

/** @param {Revocation} revocation */
function origin({ kind, created_by, created_at, reason }) {
  return decided(kind === "revoked" ? "Revoked" : capital(words(kind)), { by: created_by, at: created_at, reason });
}

/**
 * @param {Revocation} revocation
 * @param {Host} host
 */
function lift(revocation, host) {
  const body = [
    h("p", {}, scope(revocation), " ", muted(code(short(revocation.id)))),
    origin(revocation),
    h("p", {}, "Their requests are decided by policy again, unless another revocation covers them. What was cancelled stays cancelled."),
    reasonField({ autofocus: true }),
  ];
  confirm({ title: "Lift this revocation?", body, verb: "Lift" }, async ({ reason }) => {
    await send("DELETE", withQuery(`revocations/${revocation.id}`, { reason: checkedReason(reason) }));
    toast("Lifted.");
    host.refresh();
  });
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function revocations(route, host) {
  const { search } = route.query;
  /** @type {List<Revocation>} */
  const list = new List("revocations", { search: search?.trim(), order: "newest" }, host);

  /** @param {Revocation} revocation */
  const cells = (revocation) => [
    [scope(revocation, person(revocation.subject)), aside(code(short(revocation.id)), " ", h("a", { href: href("decisions", { task: revocation.id }) }, "Its receipts"))],
    badge(revocation.kind),
    origin(revocation),
    ...(may("manage") ? [revocation.may_lift ? button("Lift…", () => lift(revocation, host), { class: "small" }) : muted("Only an admin of all tenants can lift it")] : []),
  ];

  const columns = ["Applies to", "Kind", "Origin", ...(may("manage") ? ["Actions"] : [])];
  const nothing = () => (search ? nothingMatches(route) : empty("No revocation is in force", "A revocation cuts off a principal, an agent, a tenant or a session at once, and cancels their running work."));
  return {
    load: () => list.load(),
    render: () => [
      heading("Revocations", "Who is cut off now, by an operator or by an identity provider.",
        may("manage") && button("New revocation…", () => openRevoke(undefined, host.refresh), { class: "risky" })),
      filters(route, searchField(route, "Id or name")),
      list.render(columns, cells, nothing()),
    ],
  };
}
