// Secrets that the gateway shows only once. Their dialog stays until the operator has them.

import { focus, h } from "./dom.js";
import { notice } from "./notices.js";
import { button } from "./widgets.js";

/** @import { Dialog } from "./dialog.js" */
/** @import { Child } from "./dom.js" */

export class Handover {
  /** @type {(() => Child) | undefined} */
  #render;
  #isTaken = false;
  #isWarned = false;
  #isOver = false;
  #isAsking = false;
  #status = "";
  #dialog;

  /** @param {Dialog} dialog */
  constructor(dialog) {
    this.#dialog = dialog;
    dialog.isPinned = () => this.#isAsking || (this.#render !== undefined && !this.#isOver);
  }

  /**
   * Keeps the dialog open for a request whose answer has a secret.
   * @template T
   * @param {() => Promise<T>} request
   */
  async ask(request) {
    this.#isAsking = true;
    this.#dialog.paint();
    try {
      return await request();
    } finally {
      this.#isAsking = false;
    }
  }

  /**
   * @param {string} secret
   * @param {() => Child} about
   */
  showKey(secret, about) {
    const copy = async () => {
      try {
        await navigator.clipboard.writeText(secret);
        this.#taken("Copied.");
      } catch {
        // A page that came over plain HTTP from another machine has no clipboard.
        getSelection()?.selectAllChildren(this.#dialog.element.querySelector(".secret") ?? new Text());
        this.#status = "This browser does not let the page copy. The key is selected, so press Ctrl+C or ⌘C.";
        this.#dialog.paint();
      }
    };
    this.#dialog.element.addEventListener("copy", () => {
      if (getSelection()?.toString().includes(secret)) this.#taken("Copied.");
    });
    this.#show(() => [
      about(),
      h("pre", { class: "secret", role: "region", "aria-label": "The key", tabindex: 0 }, secret),
      h("p", {}, h("strong", {}, "It is shown only this once. "), "The gateway keeps just its hash."),
      this.#actions("Copy", copy, "You have not copied the key."),
    ]);
  }

  /**
   * @param {{ name: string, csv: string }} file
   * @param {() => Child} about
   */
  showFile({ name, csv }, about) {
    const url = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
    this.#dialog.onGone = () => URL.revokeObjectURL(url);
    const download = () => {
      Object.assign(document.createElement("a"), { href: url, download: name }).click();
      this.#taken(`Your browser is saving ${name}.`);
    };
    this.#show(() => [
      about(),
      h("p", {}, h("strong", {}, "Only this file has the keys. "), "The gateway keeps just their hashes. Give each person their own, then delete the file."),
      this.#actions("Download the keys", download, "You have not downloaded the keys."),
    ]);
  }

  /** Nothing until there is a secret. */
  render() {
    return this.#render && h("div", { class: "stack", "data-key": "handover" }, this.#render());
  }

  /** @param {() => Child} render */
  #show(render) {
    this.#render = render;
    this.#dialog.paint();
    focus("[data-key=take]", this.#dialog.element);
  }

  /** @param {string} status */
  #taken(status) {
    [this.#isTaken, this.#isWarned, this.#status] = [true, false, status];
    this.#dialog.paint();
  }

  /**
   * @param {string} verb
   * @param {() => unknown} take
   * @param {string} warning
   */
  #actions(verb, take, warning) {
    const close = () => {
      this.#isOver = true;
      this.#dialog.element.close();
    };
    const warn = () => {
      this.#isWarned = true;
      this.#dialog.paint();
    };
    return [
      h("div", { class: "actions" },
        button(verb, take, { class: "primary", "data-key": "take" }),
        button("Done", this.#isTaken ? close : warn, { "data-key": "done" }),
        h("span", { class: "muted", role: "status" }, this.#status)),
      this.#isWarned && notice("bad", warning, " ", button("Close anyway", close, { class: "link" })),
    ];
  }
}
