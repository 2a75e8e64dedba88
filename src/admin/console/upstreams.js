// The health of each upstream.

import { get } from "./api.js";
import { h } from "./dom.js";
import { coverage } from "./notices.js";
import { href } from "./route.js";
import { aside, row, table } from "./table.js";
import { badge, code, empty, heading, loading, muted, observeTag, prose, stamp, when } from "./widgets.js";

/** @import { View } from "./live.js" */
/** @import { Coverage, Upstream } from "./types.js" */

/** @returns {Promise<Coverage & { upstreams: Upstream[] }>} */
export const loadUpstreams = () => get("upstreams");

/** @param {Upstream} server */
function line(server) {
  const modes = { enforce: "enforce", observe: observeTag(), public: ["public ", muted("no policy")] };
  return row(server.name, [
    [h("a", { href: href("decisions", { upstream: server.name }), "data-row": true, title: "Its decisions" }, h("strong", {}, server.name)), aside(server.transport)],
    [badge(server.status), server.failing_since && aside("since ", when(server.failing_since)),
      server.failing_at.length > 0 && aside("at ", server.failing_at.map((replica, at) => [at > 0 && ", ", code(replica)]))],
    modes[server.mode],
    server.calls ? h("a", { href: href("running", { kind: "call", search: server.name }) }, server.calls) : 0,
    server.streams,
    server.last_answer_at ? stamp(server.last_answer_at) : muted("none"),
    server.last_failure_at ? [when(server.last_failure_at), aside(prose(server.last_failure ?? ""))] : muted("none"),
  ]);
}

/** @returns {View} */
export function upstreams() {
  /** @type {Awaited<ReturnType<typeof loadUpstreams>> | undefined} */
  let answer;
  const columns = ["Upstream", "Status", "Mode", "Running calls", "Open streams", "Last answer", "Last failure"];
  return {
    async load() {
      answer = await loadUpstreams();
    },
    render: () => [
      heading("Upstreams", "Each server's health at every replica. One that has been used and is quiet gets a ping."),
      answer && coverage(answer),
      !answer ? loading() : answer.upstreams.length ? table(columns, answer.upstreams.map(line)) : empty("No upstreams", "None is configured that you may see."),
    ],
  };
}
