// Tables. Where one does not fit, the style sheet stacks each row's cells under their column's names.

import { h } from "./dom.js";

/** @import { Child, Props } from "./dom.js" */

/**
 * @param {string[]} columns
 * @param {Child} rows
 * @param {string} [kind] A further class.
 */
export function table(columns, rows, kind = "") {
  const head = h("tr", {}, columns.map((column) => h("th", { scope: "col" }, column)));
  const body = h("tbody", {}, rows);
  for (const { children } of body.children) {
    if (children.length === columns.length) columns.forEach((column, at) => children[at]?.setAttribute("data-label", column));
  }
  return h("div", { class: `table ${kind}` }, h("table", {}, h("thead", {}, head), body));
}

/**
 * A click anywhere in the row goes to its `data-row` control, which is what the keyboard reaches.
 * @param {string} key
 * @param {Child[]} cells
 * @param {Props} [props]
 */
export function row(key, cells, props = {}) {
  /** @param {Event} event */
  const onclick = ({ target, currentTarget }) => {
    if (!(target instanceof Element && currentTarget instanceof Element)) return;
    const control = currentTarget.querySelector("[data-row]");
    if (!(control instanceof HTMLElement) || target.closest("a, button") || getSelection()?.toString()) return;
    control.focus();
    control.click();
  };
  return h("tr", { "data-key": key, onclick, ...props }, cells.map((cell) => h("td", {}, cell !== null && cell !== undefined && cell !== false && h("div", {}, cell))));
}

/**
 * A cell's second line.
 * @param {...Child} children
 */
export const aside = (...children) => h("div", { class: "aside" }, children);
