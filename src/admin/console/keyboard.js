// Shortcuts. Everything that they do can also be reached with Tab.

import { may, session } from "./api.js";
import { Dialog } from "./dialog.js";
import { focus, h } from "./dom.js";
import { openRevoke } from "./revoke.js";
import { facts } from "./widgets.js";

export function openHelp() {
  /** @param {...string} names */
  const keys = (...names) => names.map((name) => [h("kbd", {}, name), " "]);
  new Dialog("Keyboard", () => facts([
    ["Go to a page", [keys("1"), "to ", keys("9"), document.querySelectorAll("nav a").length > 9 && ["and ", keys("0")]]],
    ["Filter", keys("/")],
    ["Next, previous row", keys("j", "k")],
    ["Open the row", keys("Enter")],
    ["Revoke", may("manage") && keys("r")],
    ["Close a dialog, leave a field", keys("Esc")],
    ["This list", keys("?")],
  ])).open();
}

/** @param {1 | -1} step */
function moveRow(step) {
  const controls = [...document.querySelectorAll("main tbody tr:not([inert])")].flatMap((row) => row.querySelector("[data-row], a, button") ?? []);
  const at = controls.findIndex((control) => control.closest("tr")?.contains(document.activeElement));
  const next = controls[at < 0 ? 0 : at + step];
  if (next instanceof HTMLElement) next.focus();
}

/** @param {number} number */
function goToPage(number) {
  const link = document.querySelectorAll("nav a")[number - 1];
  if (link instanceof HTMLElement) link.click();
}

/** @type {Record<string, () => unknown>} */
const SHORTCUTS = {
  "/": () => focus(".filters :is(input, select)"),
  "?": openHelp,
  j: () => moveRow(1),
  k: () => moveRow(-1),
  r: () => may("manage") && openRevoke(),
  ...Object.fromEntries([1, 2, 3, 4, 5, 6, 7, 8, 9, 10].map((number) => [number % 10, () => goToPage(number)])),
};

/** @param {KeyboardEvent} event */
export function onKey(event) {
  if (!session.me || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.target instanceof Element && event.target.matches("input:not([type=checkbox]), textarea, select")) {
    if (event.key === "Escape") focus("main");
    return;
  }
  const shortcut = SHORTCUTS[event.key];
  if (!shortcut) return;
  event.preventDefault();
  shortcut();
}
