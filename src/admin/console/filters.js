// A page's filters. They live in the address, and the form only edits that.

import { h, withFields } from "./dom.js";
import { href } from "./route.js";
import { empty, input } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Route } from "./route.js" */

/** @param {Event} event */
function applyChoice({ target, currentTarget }) {
  // Typed text waits for Enter, since an auditor's every search leaves a receipt.
  const isChoice = target instanceof HTMLSelectElement || (target instanceof HTMLInputElement && target.type === "checkbox");
  if (isChoice && currentTarget instanceof HTMLFormElement) currentTarget.requestSubmit();
}

/**
 * @param {Route} route
 * @param {Child} fields
 * @param {{ more?: Child, kept?: string[] }} [options] The fields that are folded away, and the parts
 *   of the address that the form leaves alone.
 */
export function filters({ page, query }, fields, { more, kept = [] } = {}) {
  const fixed = Object.fromEntries(Object.entries(query).filter(([name]) => kept.includes(name)));
  const onsubmit = withFields((chosen) => {
    const wanted = href(page, { ...fixed, ...chosen });
    if (wanted === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = wanted;
  });
  const clear = Object.keys(query).some((name) => !kept.includes(name)) && h("a", { href: href(page, fixed) }, "Clear");
  const folded = h("div", { class: "fields" }, more);
  const inUse = [...folded.querySelectorAll("[name]")].some((field) => (field.getAttribute("name") ?? "") in query);
  return h("form", { class: "filters", role: "search", onsubmit, onchange: applyChoice },
    h("div", { class: "fields" }, fields, h("div", { class: "actions" }, h("button", {}, "Search"), clear)),
    more && h("details", { "data-in-use": inUse }, h("summary", {}, "More filters", inUse && " (in use)"), folded),
  );
}

/**
 * @param {Route} route
 * @param {string} placeholder What it looks in.
 */
export function searchField({ query }, placeholder) {
  return input("Filter", "search", { value: query.search, placeholder });
}

/**
 * The gateway refuses a name with a stray space or an invisible character, unless this is ticked.
 * @param {Route} route
 */
export const exactField = (route) => checkbox("Exact names, as typed", "exact", route);

/** @param {Route} route */
export function nothingMatches({ page }) {
  return empty("Nothing matches", h("a", { href: href(page) }, "Clear the filters"));
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Route} route
 */
export function checkbox(label, name, { query }) {
  return h("label", { class: "check", "data-key": name }, h("input", { type: "checkbox", name, value: "true", checked: name in query }), label);
}
