// What surrounds every page: the navigation, the operator, and banners about the gateway.

import { forgetCredential, may, session } from "./api.js";
import { focus, h } from "./dom.js";
import { capital, ZONE } from "./format.js";
import { openHelp } from "./keyboard.js";
import { notice, staleness } from "./notices.js";
import { openRevoke } from "./revoke.js";
import { href } from "./route.js";
import { themePicker } from "./theme.js";
import { button, muted, name } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Poll } from "./live.js" */

/** With fewer days of room for receipts, every page warns. */
const FEW_DAYS = 14;
/** The gateway gives this for any longer time. */
const MAX_DAYS = 3650;

/** @param {number} days */
function daysLeft(days) {
  return `${days >= MAX_DAYS ? "over " : ""}${days} ${days === 1 ? "day" : "days"} left`;
}

function signOut() {
  forgetCredential();
  // Nothing that was loaded stays in memory.
  location.reload();
}

/**
 * @param {{ page: string, attention?: string }[]} pages Each with what needs a look there.
 * @param {string} current
 */
function sidebar(pages, current) {
  const { me } = session;
  const links = pages.map(({ page, attention }) =>
    h("a", { href: href(page), "aria-current": page === current && "page" }, capital(page), attention && [" ", h("span", { class: "badge warn" }, attention)]),
  );
  return h("aside", { class: "sidebar" },
    h("div", { class: "brand" }, h("img", { src: "console/icon.svg", alt: "" }), "leasegate"),
    h("nav", { "aria-label": "Pages" }, links),
    may("manage") && button("Revoke…", () => openRevoke(), { class: "risky" }),
    h("footer", {},
      me && h("p", { class: "operator" }, h("strong", {}, name(me.name)), " ", muted(me.roles.join(", "), me.tenant && [" of ", name(me.tenant)], me.upstreams && ` for ${me.upstreams.join(", ")}`)),
      themePicker(),
      h("div", { class: "actions" }, button("Shortcuts", openHelp, { class: "link" }), button("Sign out", signOut, { class: "link" })),
      me && h("small", { class: "muted" }, `Times in ${ZONE}`, h("br"), `${me.version}, replica ${me.replica}`, h("br"), `Receipts: ${daysLeft(me.receipts_days_left)}`),
    ),
  );
}

function modes() {
  const { observed = [], receipts_writable = true, receipts_days_left = MAX_DAYS, over_receipt_share = [] } = session.me ?? {};
  return [
    !receipts_writable && notice("bad", h("strong", {}, "Receipts cannot be written. "), "Protected calls get retry until they can. Revoking and cancelling still work."),
    receipts_writable && receipts_days_left < FEW_DAYS && notice("warn", h("strong", {}, `Room for receipts: ${daysLeft(receipts_days_left)}. `),
      "Near the cap, those who have written most are refused, unless the config drops the oldest receipts. Free space on the disk, or raise max_size."),
    over_receipt_share.length > 0 && notice("bad", h("strong", {}, "Some callers are refused for their share of the receipts. "), "They belong to ",
      over_receipt_share.map((tenant, at) => [at > 0 && ", ", name(tenant) ?? "no tenant"]), "."),
    observed.length > 0 && notice("observe", h("strong", {}, `Observe mode on ${observed.join(", ")}. `), "What policy would refuse there is recorded and let through. ",
      h("a", { href: href("decisions", { verdict: "would_refuse" }) }, "See what it would refuse"),
      may("audit") && [", or ", h("a", { href: href("usage", { show: "refusals" }) }, "count it by person")], "."),
  ];
}

/**
 * @param {{ pages: { page: string, attention?: string }[], current: string, polls: Poll[] }} state
 * @param {Child} content
 */
export function shell({ pages, current, polls }, content) {
  const failed = polls.some(({ error, isLate }) => error !== undefined || isLate);
  return h("div", { class: "shell" },
    button("Skip to the page", () => focus("main"), { class: "skip" }),
    sidebar(pages, current),
    h("main", { tabindex: -1, class: failed ? "page failed" : "page" },
      h("div", { class: "banners" }, staleness(polls), modes()),
      h("div", { class: "stack", "data-key": current }, content),
    ),
  );
}
