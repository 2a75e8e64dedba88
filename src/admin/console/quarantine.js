// Results that are finished and may not be shown.

import { get, may, send, withQuery } from "./api.js";
import { openCard } from "./card.js";
import { confirm, toast } from "./dialog.js";
import { focus, h, withFields } from "./dom.js";
import { filters, nothingMatches, searchField } from "./filters.js";
import { short, size } from "./format.js";
import { List } from "./list.js";
import { failure, notice, sentence } from "./notices.js";
import { payload } from "./payload.js";
import { checkedReason, decided, reasonField } from "./reason.js";
import { openReceipt } from "./receipt.js";
import { href } from "./route.js";
import { aside } from "./table.js";
import { badge, briefCallerFacts, button, code, empty, facts, heading, muted, name, plainWho, select, stamp, upstream, when, who } from "./widgets.js";

/** @import { Card } from "./card.js" */
/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Held } from "./types.js" */

/** @typedef {{ content: string | null, redacted: boolean }} Content */

const STATUSES = { "": "Any", withheld: "Withheld", declassified: "Declassified", expired: "Expired" };

/** @param {Held} held */
function declassification({ declassification: last }) {
  return last && [decided("Declassified", last), !last.holds && aside("A later revocation of its owner ended that.")];
}

/** @param {Content} result */
function contentOf({ content, redacted }) {
  if (content === null) return notice("warn", "It cannot be shown, because a secret is in the name of one of its fields.");
  return [
    redacted && notice("warn", h("strong", {}, "Secrets are redacted. "), "Each is marked below."),
    payload("Result", content, { redacted }),
  ];
}

/**
 * @param {Held} held
 * @param {Card<Held>} card
 * @param {Host} host
 */
function discard(held, card, host) {
  const body = [
    h("p", {}, "Result ", code(short(held.id)), " of ", h("strong", {}, name(held.tool ?? "a call")), " for ", plainWho(held), ", withheld at ", when(held.created_at)),
    h("p", {}, "The gateway's copy is deleted for good. An HTTP server keeps its own, which the gateway still guards."),
    reasonField({ autofocus: true }),
  ];
  confirm({ title: "Discard this result?", body, verb: "Discard", danger: true }, async ({ reason }) => {
    await send("DELETE", withQuery(`quarantine/${held.id}`, { reason: checkedReason(reason) }));
    card.close();
    toast(`Discarded ${short(held.id)}.`);
    host.refresh();
  });
}

/**
 * @param {string} id
 * @param {Route} route
 * @param {Host} host
 */
function open(id, route, host) {
  /** @type {Content | undefined} */
  let result;

  /** @type {(held: Held, card: Card<Held>) => Element} */
  function actions(held, card) {
    const { action, changed } = card;
    const read = () => action.run(async () => {
      result = await get(`quarantine/${id}`);
      host.paint();
      focus("dialog pre");
    });
    const onsubmit = withFields(({ reason }) => action.run(async () => {
      changed(await send("POST", `quarantine/${id}/declassify`, { reason: checkedReason(reason, { required: true }) }));
      host.refresh();
    }));
    // Only what has been read can be released.
    const mayRelease = result !== undefined && held.status === "withheld" && !held.obstacle;
    return h("form", { class: "ruling stack", onsubmit },
      held.barred === "own_call" && notice("info", "This is your own result, so someone else must read and declassify it."),
      mayRelease && [
        h("p", { class: "muted" }, "Once it is declassified, its owner's next fetch gets it, whatever policy or the classifier says. Secrets are still taken out."),
        reasonField({ required: true }),
      ],
      failure(action.error),
      h("div", { class: "actions" },
        !result && !held.barred && [button("Read", read, { class: "primary", "data-key": "read", ...action.props }), muted("Your look leaves a receipt.")],
        mayRelease && h("button", { class: "primary", ...action.props }, "Declassify"),
        held.barred !== "other_upstream" && button("Discard…", () => discard(held, card, host), { class: "risky" })));
  }

  // The item's own route would count as a look at its content.
  const load = async () => /** @type {{ quarantine: Held[] }} */ (await get("quarantine", { search: id })).quarantine.find((own) => own.id === id) ?? null;
  openCard(route, { title: "Withheld result", missing: "It was discarded, or its time is over.", load }, (held, card) => [
    h("header", { class: "spread" }, h("h3", { class: "title" }, name(held.tool ?? "call"), " ", muted("on ", upstream(held.upstream))), badge(held.status)),
    h("div", { class: "stack", "data-key": "decision", role: "status" }, declassification(held), held.obstacle && held.barred !== "own_call" && notice("warn", sentence(held.obstacle))),
    facts([
      ...briefCallerFacts(held),
      ["Size", size(held.bytes)],
      ["Withheld", [when(held.created_at), " ", held.receipt && button("Why?", () => openReceipt(held.receipt ?? ""), { class: "link" })]],
      [held.status === "expired" ? "Expired" : "Expires", when(held.expires_at)],
      ["Kept until", held.kept_until !== held.expires_at && when(held.kept_until)],
      ["Task", held.task && h("a", { href: href(`tasks/${held.task}`) }, code(held.task))],
      ["Result id", [code(held.id), " ", h("a", { href: href("decisions", { task: held.execution }) }, "Its receipts")]],
    ]),
    h("div", { class: "stack result", "data-key": "content" }, result && contentOf(result)),
    may("approve") && actions(held, card),
  ]);
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function quarantine(route, host) {
  const { search, status } = route.query;
  /** @type {List<Held>} */
  const list = new List("quarantine", { search: search?.trim(), status, order: "newest" }, host);

  /** @param {Held} held */
  const cells = (held) => [
    [h("a", { href: href(`quarantine/${held.id}`, route.query), "data-row": true }, h("strong", {}, name(held.tool ?? "call")), " ", code(short(held.id))),
      aside(size(held.bytes), " from ", upstream(held.upstream))],
    who(held),
    [badge(held.status), declassification(held)],
    stamp(held.created_at),
    stamp(held.expires_at),
  ];

  const nothing = () => (search || status ? nothingMatches(route) : empty("Nothing is in quarantine", "A finished result is kept here when its owner may not be shown it."));
  return {
    load: () => list.load(),
    open: (id) => open(id, route, host),
    render: () => [
      heading("Quarantine", "Finished results that their owners may not see now. Open one to read, declassify or discard it."),
      filters(route, [searchField(route, "Id, name or tool"), select("Status", "status", STATUSES, status)]),
      list.render(["Result of", "Owner", "Status", "Withheld", "Expires"], cells, nothing()),
    ],
  };
}
