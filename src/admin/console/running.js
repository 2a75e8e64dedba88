// The calls, streams, sessions and server processes that exist now, and ending one.

import { may, send } from "./api.js";
import { confirm, toast } from "./dialog.js";
import { h } from "./dom.js";
import { filters, nothingMatches, searchField } from "./filters.js";
import { count, short } from "./format.js";
import { List } from "./list.js";
import { checkedReason, reasonField } from "./reason.js";
import { openRevoke } from "./revoke.js";
import { href } from "./route.js";
import { aside } from "./table.js";
import { badge, button, callerFacts, code, empty, facts, heading, muted, name, stamp, tabs, upstream, when, who } from "./widgets.js";

/** @import { Host, View } from "./live.js" */
/** @import { Route } from "./route.js" */
/** @import { Running } from "./types.js" */

const KINDS = { "": "All", call: "Calls", stream: "Streams", session: "Sessions", process: "Processes" };
const CONSEQUENCES = {
  call: "The server is told to stop, and the answer is withheld.",
  stream: "The stream is closed.",
  session: "The session is closed, with the calls and streams in it.",
  process: "The server's process is stopped, with the calls and tasks in it.",
};

/** @param {Running} item */
function what({ tool, method, pid, calls }) {
  return [tool ? h("strong", {}, name(tool)) : method, pid !== null && `pid ${pid}`, calls !== null && muted(` with ${count(calls, "call")}`)];
}

/**
 * @param {Running} item
 * @param {Host} host
 */
function end(item, host) {
  const body = [
    h("p", {}, what(item), " ", muted("on ", upstream(item.upstream))),
    facts([...callerFacts(item), ["Started", when(item.started_at)], ["Id", code(item.id)]]),
    h("p", {}, CONSEQUENCES[item.kind], " The caller can start another; to prevent that, revoke."),
    reasonField({ autofocus: true }),
  ];
  confirm({ title: `End this ${item.kind}?`, body, verb: `End the ${item.kind}`, danger: true }, async ({ reason }) => {
    await send("POST", `running/${item.id}/end`, { reason: checkedReason(reason) });
    toast(`The ${item.kind} has ended.`);
    host.refresh();
  });
}

/**
 * @param {Route} route
 * @param {Host} host
 * @returns {View}
 */
export function running(route, host) {
  const { kind, search } = route.query;
  /** @type {List<Running>} */
  const list = new List("running", { kind, search: search?.trim() }, host);

  /** @param {Running} item */
  const cells = (item) => [
    [badge(item.kind), " ", what(item),
      aside(item.kind === "call" ? h("a", { href: href("decisions", { task: item.id }), title: "Its receipts" }, code(short(item.id))) : code(short(item.id)),
        item.task && [" of task ", h("a", { href: href(`tasks/${item.task}`) }, code(short(item.task)))],
        item.mcp_session && [" in session ", code(short(item.mcp_session))])],
    item.principal ? who(item) : muted("no credential"),
    [upstream(item.upstream), aside("at replica ", code(item.replica))],
    stamp(item.started_at),
    ...(may("manage") ? [h("div", { class: "actions" },
      button("End…", () => end(item, host), { class: "small" }),
      item.principal && button("Revoke…", () => openRevoke(item, host.refresh), { class: "risky small" }))] : []),
  ];

  const columns = ["What", "Caller", "Upstream", "Started", ...(may("manage") ? ["Actions"] : [])];
  const nothing = () => (search ? nothingMatches(route) : empty("Nothing is running", "Calls, streams, sessions and servers' processes are listed here for as long as they last."));
  return {
    load: () => list.load(),
    render: () => [
      heading("Running", "What is under way at every replica, oldest first.", tabs(route, "kind", KINDS)),
      filters(route, searchField(route, "Id, name or tool"), { kept: ["kind"] }),
      list.render(columns, cells, nothing()),
      (!kind || kind === "session") && list.answer.sessions_since &&
        h("p", { class: "footnote" }, "A session that was opened before a replica's start at ", when(list.answer.sessions_since), " may be missing. Its calls and streams are listed."),
    ],
  };
}
