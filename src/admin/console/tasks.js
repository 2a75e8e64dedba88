// The list of tasks.

import { may } from "./api.js";
import { h } from "./dom.js";
import { exactField, filters, searchField } from "./filters.js";
import { short, words } from "./format.js";
import { List } from "./list.js";
import { openRevoke } from "./revoke.js";
import { href } from "./route.js";
import { aside } from "./table.js";
import { statusOf } from "./task.js";
import { button, code, empty, heading, input, name, select, stamp, upstream, who } from "./widgets.js";

/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Task } from "./types.js" */

const STATUSES = { "": "Any", working: "Working", input_required: "Waiting for input", completed: "Completed", failed: "Failed", cancelled: "Cancelled", lost: "Lost" };

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function tasks(route, host) {
  const { status, search, principal, agent, tenant, exact } = route.query;
  /** @type {List<Task>} */
  const list = new List("tasks", { status: status === "all" ? undefined : status, search: search?.trim(), principal, agent, tenant, exact, order: "newest", refresh: "true" }, host);

  /** @param {Task} task */
  const cells = (task) => [
    [h("a", { href: href(`tasks/${task.task}`), "data-row": true }, h("strong", {}, name(task.tool ?? "task")), " ", code(short(task.task))),
      aside(`${task.work}, on `, upstream(task.upstream, task.mode === "observe"))],
    [statusOf(task), task.cancel && aside("cause: ", words(task.cancel.cause))],
    who(task),
    stamp(task.created_at),
    ...(may("manage") ? [button("Revoke…", () => openRevoke(task, host.refresh), { class: "risky small" })] : []),
  ];

  const nothing = () => (Object.keys(route.query).length
    ? empty("No task matches", "A principal, an agent and a tenant must match exactly. ", h("a", { href: href("tasks") }, "Clear the filters"))
    : empty("No tasks", "A call becomes a task when its server gives it an id."));

  const columns = ["Task", "Status", "Caller", "Started", ...(may("manage") ? ["Actions"] : [])];
  return {
    load: () => list.load(),
    render: () => [
      heading("Tasks", "Long-running calls, newest first, each bound to whoever started it."),
      filters(route, [searchField(route, "Id, name or tool"), select("Status", "status", STATUSES, status)], {
        more: [input("Principal", "principal", { value: principal }), input("Agent", "agent", { value: agent }), input("Tenant", "tenant", { value: tenant }), exactField(route)],
      }),
      list.render(columns, cells, nothing()),
    ],
  };
}
