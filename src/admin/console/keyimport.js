// The dialog that makes keys from a CSV file: a dry run first, then all of them or none.

import { send } from "./api.js";
import { Dialog } from "./dialog.js";
import { h, lazy, withFields } from "./dom.js";
import { count, day, size } from "./format.js";
import { endOf, questions } from "./keyfields.js";
import { failure, notice, sentence, warnings } from "./notices.js";
import { Handover } from "./secret.js";
import { aside, row, table } from "./table.js";
import { button, code, muted, name, plainWho, select, tags } from "./widgets.js";

/** @import { Host } from "./live.js" */
/** @import { Import } from "./types.js" */

const MOST_BYTES = 1024 * 1024;
const MOST_NAMED = 10;
const COLUMNS = ["tenant", "agent", "purpose", "groups", "scopes", "expires"];
const SETTLED_HERE = ["exists", "unknown_column", "ambiguous_date"];
const EXISTING = { "": "Are an error", skip: "Are skipped", add: "Get another key" };
const DATE_ORDERS = { "": "Choose", dmy: "Day, month, year", mdy: "Month, day, year" };

/**
 * The gateway gets the bytes, since it says how to save a file that is not UTF-8.
 * @param {File} file
 */
async function base64(file) {
  return btoa(Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""));
}

/**
 * The table has the row and the column, and the dialog has its own controls for the command's options.
 * @param {Import["errors"][number]} error
 */
function problem({ message, kind }) {
  const text = message.replace(/^row \d+(, column "(?:[^"\\]|\\.)*")?: /, "");
  return sentence(SETTLED_HERE.includes(kind) ? text.replace(/[;,][^;,]*`--.*$/s, "") : text);
}

/** @param {Import} plan */
function errorTable({ errors }) {
  return table(["Row", "Column", "Problem"], errors.map((error, index) => row(String(index), [error.row, name(error.column), problem(error)])));
}

/** @param {Import} plan */
function keyTable({ keys }) {
  return table(["Row", "Caller", "Groups", "Scopes", "Ends"], keys.map((key) =>
    row(String(key.row), [key.row, [plainWho(key), key.purpose && aside(name(key.purpose))], tags(key.groups), tags(key.scopes), endOf(key.expires_at)])));
}

/** @param {Import} plan */
function skipped({ skipped: rows }) {
  const more = rows.length > MOST_NAMED ? ` and ${rows.length - MOST_NAMED} more` : "";
  return rows.length > 0 && notice("info", `${rows.length === 1 ? "Row" : "Rows"} ${rows.slice(0, MOST_NAMED).join(", ")}${more}: skipped, since such a key exists.`);
}

/** @param {Host} host */
export function openImport(host) {
  /** @type {{ name: string, csv_base64: string } | undefined} */
  let file;
  /** @type {{ existing?: string, date_order?: string, ignore_columns?: string[] }} */
  let choices = {};
  /** @type {{ sent: object, plan: Import } | undefined} What the last dry run was asked, and said. */
  let checked;
  /** The kinds of error that this file has had, whose remedies stay in sight. */
  const met = new Set();
  let runs = 0;

  // A later choice overtakes a dry run that is under way, so this is no `Action`.
  async function check() {
    const run = (runs += 1);
    const sent = { ...choices, csv_base64: file?.csv_base64 };
    checked = dialog.action.error = undefined;
    dialog.paint();
    try {
      /** @type {Import} */
      const plan = await send("POST", "keys/import", { ...sent, dry_run: true });
      if (run !== runs) return;
      checked = { sent, plan };
      for (const { kind } of plan.errors) met.add(kind);
    } catch (error) {
      if (run === runs) dialog.action.error = error;
    }
    dialog.paint();
  }

  /** @param {Event} event */
  async function picked({ target }) {
    const chosen = target instanceof HTMLInputElement && target.files?.[0];
    if (!chosen) return;
    await dialog.action.run(async () => {
      runs += 1;
      [file, checked, choices] = [undefined, undefined, {}];
      met.clear();
      if (chosen.size > MOST_BYTES) throw new Error(`This file has ${size(chosen.size)}, and ${size(MOST_BYTES)} fit. Split it`);
      file = { name: chosen.name, csv_base64: await base64(chosen) };
    });
    // Or choosing the same file again, once it is corrected, would be no change.
    target.value = "";
    if (dialog.action.error === undefined) await check();
  }

  /** @param {typeof choices} more */
  function choose(more) {
    choices = { ...choices, ...more };
    return check();
  }

  /** @param {NonNullable<typeof checked>} shown */
  const make = ({ sent, plan }) => dialog.action.run(async () => {
    /** @type {Import} */
    const made = await handover.ask(() => send("POST", "keys/import", { ...sent, confirm: plan.questions.length > 0 }));
    handover.showFile({ name: `leasegate-keys-${day(Date.now())}.csv`, csv: made.csv ?? "" }, () => [
      notice("good", h("strong", {}, `${count(made.keys.length, "key is", "keys are")} made.`)),
      skipped(made),
    ]);
    host.refresh();
  });

  function remedies() {
    const unknown = checked?.plan.errors.flatMap(({ kind, column }) => (kind === "unknown_column" && column !== null ? [column] : [])) ?? [];
    const { ignore_columns: ignored = [] } = choices;
    const ignore = () => {
      dialog.element.focus();
      return choose({ ignore_columns: [...ignored, ...unknown] });
    };
    return [
      (met.has("exists") || met.has("ambiguous_date")) && h("form", { class: "columns", onchange: withFields(({ existing, date_order }) => choose({ existing, date_order })) },
        met.has("exists") && select("Rows whose key exists", "existing", EXISTING),
        met.has("ambiguous_date") && select("Order of dates", "date_order", DATE_ORDERS)),
      ignored.length > 0 && h("p", { class: "muted" }, "Ignored: ", tags(ignored)),
      unknown.length > 0 && h("div", { class: "actions", "data-key": "ignore" }, button(unknown.length === 1 ? "Ignore this column" : "Ignore these columns", ignore), tags(unknown)),
    ];
  }

  /** @param {Import} plan */
  function summary({ errors, keys }) {
    const advice = errors.every(({ kind }) => SETTLED_HERE.includes(kind)) ? "Choose what to do below, or correct the file." : "Correct the file and choose it again.";
    if (errors.length) return notice("bad", h("strong", {}, `${count(errors.length, "problem")}, so no key is made. `), advice);
    return notice("info", keys.length ? [h("strong", {}, "Nothing is made yet. "), `This file would make ${count(keys.length, "key")}.`] : "This file would make no key.");
  }

  /** @param {NonNullable<typeof checked>} shown */
  function report(shown) {
    const { plan } = shown;
    const isDoubted = plan.questions.length > 0;
    const label = `Make ${count(plan.keys.length, "key")}${isDoubted ? " with these names" : ""}`;
    return [
      skipped(plan),
      questions(plan.questions),
      warnings(plan),
      plan.keys.length > 0 && h("div", { class: "actions", "data-key": "make" }, button(label, () => make(shown), { class: isDoubted ? "risky" : "primary", ...dialog.action.props })),
      (plan.errors.length > 0 || plan.keys.length > 0) && lazy(`run ${runs}`, (place) => place.append(plan.errors.length ? errorTable(plan) : keyTable(plan))),
    ];
  }

  const form = () => [
    h("p", { class: "muted" }, "A CSV file, as a spreadsheet saves it. Its first row names the columns: ", code("principal"), ", and any of ",
      COLUMNS.map((column, index) => [index > 0 && ", ", code(column)]), ". Either all of its keys are made, or none."),
    h("div", { class: "actions", "data-key": "file" },
      h("input", { type: "file", accept: ".csv,.tsv,.txt,text/csv", hidden: true, onchange: picked }),
      button(file ? "Choose a file again…" : "Choose a file…", () => dialog.element.querySelector("input")?.click(), { autofocus: true, ...dialog.action.props }),
      name(file?.name)),
    h("div", { class: "stack", "data-key": "summary", role: "status" }, checked ? summary(checked.plan) : file && dialog.action.error === undefined && muted("Checking…")),
    h("div", { class: "stack", "data-key": "remedies" }, remedies()),
    failure(dialog.action.error),
    h("div", { class: "stack", "data-key": "report" }, checked && report(checked)),
  ];

  /** @type {Dialog} */
  const dialog = new Dialog("Import keys", () => handover.render() ?? form(), "widest");
  const handover = new Handover(dialog);
  dialog.open();
}
