// The work that a revocation, or a change of a key, stops.

import { h } from "./dom.js";
import { count, short } from "./format.js";
import { coverage, warnings } from "./notices.js";
import { href } from "./route.js";
import { code, name, plainWho } from "./widgets.js";

/** @import { Coverage, Stopped, Task } from "./types.js" */

/** @typedef {Coverage & { stopped: Stopped, warnings: string[] }} Effects */

const MOST_LISTED = 8;

/**
 * @param {Effects} answer
 * @param {Task[]} known They give the tasks their tools and callers.
 * @param {boolean} done
 */
export function effects(answer, known, done) {
  const { tasks_cancelled, calls_cancelled, streams_closed, sealed_tasks, cancels_owed } = answer.stopped;
  /** @param {string} id */
  const task = (id) => {
    const own = known.find((other) => other.task === id);
    const label = [name(own?.tool), " ", code(short(id))];
    return h("li", {}, done ? h("a", { href: href(`tasks/${id}`) }, label) : label, own && [" of ", plainWho(own)]);
  };
  /** @param {string[]} ids */
  const tasks = (ids) => h("ul", {}, ids.slice(0, MOST_LISTED).map(task), ids.length > MOST_LISTED && h("li", {}, `and ${ids.length - MOST_LISTED} more`));
  const will = done ? "" : "will be ";
  return [
    warnings(answer),
    coverage(answer),
    h("ul", { class: "effects" },
      h("li", {}, h("strong", {}, count(tasks_cancelled.length, "task")), ` ${will}cancelled`, tasks(tasks_cancelled)),
      h("li", {}, h("strong", {}, count(calls_cancelled, "call")), ` ${will}cancelled`),
      h("li", {}, h("strong", {}, count(streams_closed, "stream")), ` ${will}closed`),
      sealed_tasks.length > 0 && h("li", {}, h("strong", {}, count(sealed_tasks.length, "sealed task")), " may finish, with results withheld", tasks(sealed_tasks)),
      cancels_owed ? h("li", {}, h("strong", {}, count(cancels_owed, "cancel")), " not yet delivered to a server; the gateway keeps trying") : null),
  ];
}
