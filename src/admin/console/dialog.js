// Dialogs, and the state of an action that the operator has begun.

import { focus, h, morph, withFields } from "./dom.js";
import { failure } from "./notices.js";
import { button } from "./widgets.js";

/** @import { Child } from "./dom.js" */

const TOAST_MS = 6000;
let toastTimer = 0;

/** @param {...Child} message */
export function toast(...message) {
  const place = document.getElementById("toast");
  if (!place) return;
  morph(place, h("p", {}, message));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => morph(place, []), TOAST_MS);
}

/** Runs one request at a time, so that a double click acts once, and keeps its error to be shown. */
export class Action {
  busy = false;
  /** @type {unknown} */
  error;
  #paint;

  /** @param {() => void} paint */
  constructor(paint) {
    this.#paint = paint;
  }

  /** @param {() => Promise<unknown>} work */
  async run(work) {
    if (this.busy) return;
    this.busy = true;
    this.error = undefined;
    this.#paint();
    try {
      await work();
    } catch (error) {
      this.error = error;
    }
    this.busy = false;
    this.#paint();
  }

  /** For its buttons. A disabled one would lose the focus. */
  get props() {
    return { "aria-disabled": this.busy && "true" };
  }
}

/** @type {Set<Dialog>} */
const opened = new Set();

export class Dialog {
  element = document.createElement("dialog");
  action = new Action(() => this.paint());
  /** Called when the operator closes it. */
  onClosed = () => {};
  /** Called when it has gone, for whatever reason. */
  onGone = () => {};
  /** While this holds, nothing closes it: not Esc, not another page, and not the end of the sign-in. */
  isPinned = () => false;
  #title;
  #render;

  /**
   * @param {string} title
   * @param {() => Child} render
   * @param {"sheet" | "wide" | "widest" | ""} [shape]
   */
  constructor(title, render, shape = "") {
    this.#title = title;
    this.#render = render;
    this.element.className = shape;
    this.element.ariaLabel = title;
    this.element.tabIndex = -1;
  }

  open() {
    this.element.oncancel = (event) => {
      if (this.isPinned()) event.preventDefault();
    };
    this.element.onclose = () => {
      // A browser lets a page refuse Esc only once.
      if (this.isPinned()) return this.element.showModal();
      this.dismiss();
      this.onClosed();
      // What opened it may have gone with the action.
      if (document.activeElement === document.body) focus("main");
    };
    this.paint();
    document.body.append(this.element);
    this.element.showModal();
    opened.add(this);
  }

  dismiss() {
    this.element.onclose = null;
    this.element.close();
    this.element.remove();
    opened.delete(this);
    this.onGone();
  }

  paint() {
    const close = !this.isPinned() && button("Close", () => this.element.close(), { class: "quiet" });
    morph(this.element, [h("header", {}, h("h2", {}, this.#title), close), h("div", { class: "stack" }, this.#render())]);
  }
}

/** Takes away what belonged to the page that is being left. */
export function dismissAll() {
  document.getElementById("toast")?.replaceChildren();
  for (const dialog of [...opened].reverse()) if (!dialog.isPinned()) dialog.dismiss();
}

/** Whether leaving the page would lose something. */
export const hasPinned = () => [...opened].some((dialog) => dialog.isPinned());

export function paintDialogs() {
  for (const dialog of opened) dialog.paint();
}

/**
 * Asks before acting. The dialog stays open, with what was typed, if the action fails.
 * @param {{ title: string, body: Child, verb: string, danger?: boolean }} question
 * @param {(fields: Record<string, string>) => Promise<unknown>} act
 */
export function confirm({ title, body, verb, danger }, act) {
  // Cloned for each drawing, since `morph` takes its children apart.
  const content = h("div", { class: "stack" }, body);
  const onsubmit = withFields((fields) => dialog.action.run(() => act(fields).then(() => dialog.element.close())));
  /** @type {Dialog} */
  const dialog = new Dialog(title, () => {
    const submit = h("button", { class: danger ? "danger" : "primary", ...dialog.action.props }, verb);
    return h("form", { class: "stack", onsubmit }, content.cloneNode(true), failure(dialog.action.error), h("div", { class: "actions" }, submit));
  });
  dialog.open();
}
