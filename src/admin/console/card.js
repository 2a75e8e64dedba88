// One item of a list, in a sheet over it. An item's buttons are only here, where no refresh of the
// list can put another item under them.

import { Dialog } from "./dialog.js";
import { Poll } from "./live.js";
import { staleness } from "./notices.js";
import { href } from "./route.js";
import { empty, loading } from "./widgets.js";

/** @import { Action } from "./dialog.js" */
/** @import { Child } from "./dom.js" */
/** @import { Route } from "./route.js" */

/**
 * @template T
 * @typedef {object} Card What a card may ask of its sheet.
 * @property {Action} action
 * @property {(item: T) => void} changed Shows the item as an action has left it.
 * @property {() => void} close
 */

/**
 * @template T
 * @param {Route} route Its `id` names the item.
 * @param {{ title: string, missing: string, load: () => Promise<T | null> }} source
 * @param {(item: T, card: Card<T>) => Child} render
 */
export function openCard({ page, query }, { title, missing, load }, render) {
  /** @type {T | null | undefined} Null if there is none. */
  let item;
  let changes = 0;
  const poll = new Poll(async () => {
    const before = changes;
    const loaded = await load();
    // What was read before an action would bring its form back.
    if (changes === before) item = loaded;
  }, () => dialog.paint());

  /** @type {Dialog} */
  const dialog = new Dialog(title, () => [
    staleness([poll]),
    item ? render(item, card) : item === null ? empty("It is not here any more", missing) : poll.error === undefined && loading(),
  ], "sheet");
  /** @type {Card<T>} */
  const card = {
    action: dialog.action,
    changed(now) {
      changes += 1;
      item = now;
      // The button that was pressed is about to go.
      dialog.element.focus();
    },
    close: () => dialog.element.close(),
  };
  dialog.onGone = () => poll.stop();
  dialog.onClosed = () => history.replaceState(null, "", href(page, query));
  dialog.open();
  void poll.now();
}
