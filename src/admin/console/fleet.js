// The replicas, and the delivery of their receipts to sinks.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { coverage, sentence } from "./notices.js";
import { aside, row, table } from "./table.js";
import { badge, code, heading, loading, muted, name, stamp, when } from "./widgets.js";

/** @import { View } from "./live.js" */
/** @import { Coverage, Replica, Sink } from "./types.js" */

/** @param {Replica} replica */
function replicaRow(replica) {
  return row(replica.name, [
    [code(replica.name), replica.is_this && muted(" serves this page")],
    [badge(replica.problem ? "unreachable" : "ok"), replica.problem && aside(sentence(replica.problem))],
    code(replica.url),
    replica.seen_at && stamp(replica.seen_at),
  ]);
}

/** @param {Sink} sink */
function sinkRow(sink) {
  return row(`${sink.name} ${sink.replica}`, [
    [h("strong", {}, name(sink.name)), aside(`${sink.format} to `, name(sink.destination), sink.reveal && ", with names")],
    code(sink.replica),
    [badge(sink.status), sink.failing_since && aside("since ", when(sink.failing_since)), sink.failure && aside(sentence(sink.failure))],
    [sink.lag_lines ? `${count(sink.lag_lines, "line")}, ${duration(sink.lag_seconds * 1000)}` : muted("nothing"),
      sink.lost_lines > 0 && h("div", {}, h("span", { class: "badge bad" }, `${count(sink.lost_lines, "line")} lost`))],
    sink.last_delivery_at ? stamp(sink.last_delivery_at) : muted("none"),
  ]);
}

/** @returns {View} */
export function fleet() {
  /** @type {{ replicas: Replica[] } | undefined} */
  let members;
  /** @type {Coverage & { sinks: Sink[] } | undefined} */
  let delivery;
  return {
    async load() {
      [members, delivery] = await Promise.all([get("replicas"), get("sinks")]);
    },
    render: () => [
      heading("Fleet", "Each replica keeps its own receipts, so an answer is whole only if all of them are reached."),
      !members || !delivery ? loading() : [
        h("h2", {}, "Replicas"),
        table(["Replica", "Status", "Address", "Last seen"], members.replicas.map(replicaRow)),
        h("h2", {}, "Sinks"),
        coverage(delivery),
        delivery.sinks.length
          ? table(["Sink", "Replica", "Status", "Waiting", "Last delivery"], delivery.sinks.map(sinkRow))
          : h("p", { class: "muted" }, "No sink is configured, so receipts stay at their replicas."),
      ],
    ],
  };
}
