// Shows JSON that an agent or a server wrote, with the gateway's redactions marked.

import { h, lazy } from "./dom.js";
import { number } from "./format.js";
import { button, prose } from "./widgets.js";

const MARK = /(\[redacted:[^\]"]{1,100}\])/;
const DEEPEST_INDENT = 16;
// The browser lays out one block at a time, so that it can answer the operator in between.
const BLOCK_LENGTH = 4000;
const BUSY_MS = 10;
const LENGTH_UNASKED = 1_000_000;

/**
 * Lays JSON out without parsing it, since a parser could round a number that is being approved.
 * @param {string} json
 * @returns {Generator<string>} Pieces that may each end a block.
 */
function* pieces(json) {
  // An escape is one token, so that a quote or an `n` after a backslash is never mistaken.
  const inString = /\\r\\n|\\.|"|\[redacted:[^\]"\\]{1,100}\]|[^\\"[ ]{1,200} ?|./suy;
  const outside = /\{\s*\}|\[\s*\]|\s+|[\w.+-]{1,200}|./suy;
  let [depth, isInString] = [0, false];
  const lineBreak = () => `\n${"  ".repeat(Math.max(0, Math.min(depth, DEEPEST_INDENT)))}`;
  for (let at = 0; at < json.length; ) {
    const pattern = isInString ? inString : outside;
    pattern.lastIndex = at;
    const token = pattern.exec(json)?.[0] ?? json.charAt(at);
    at += token.length;
    if (token === '"') isInString = !isInString;
    if (token === "{" || token === "[") depth += isInString ? 0 : 1;
    if (token === "}" || token === "]") depth -= isInString ? 0 : 1;
    // A line break keeps its escape, so that the text cannot pass for further members.
    if (isInString) yield token === "\\n" || token === "\\r\\n" ? `${token}\n` : token;
    else if (token === "}" || token === "]") yield lineBreak() + token;
    else if (token === "{" || token === "[" || token === ",") yield token + lineBreak();
    else yield token === ":" ? ": " : token.trim();
  }
}

/**
 * A block ends with a line if it can.
 * @param {string} json
 */
function* blocks(json) {
  let text = "";
  for (const piece of pieces(json)) {
    text += piece;
    if (text.length < BLOCK_LENGTH) continue;
    const end = text.lastIndexOf("\n") + 1 || text.length;
    yield text.slice(0, end);
    text = text.slice(end);
  }
  yield text;
}

/**
 * @param {string} label
 * @param {string} json
 * @param {{ redacted: boolean }} changes What the gateway says that it did. Without
 *   that, text that looks like one of its marks is the sender's own, and is not highlighted.
 */
export function payload(label, json, { redacted }) {
  return lazy(label, (place) => {
    const text = h("pre", { role: "region", "aria-label": label, tabindex: 0 });
    const rest = blocks(json);
    let [shown, wanted] = [0, LENGTH_UNASKED];

    function draw() {
      text.ariaBusy = "true";
      for (const deadline = performance.now() + BUSY_MS, limit = shown + 8 * BLOCK_LENGTH; shown < limit && performance.now() < deadline; ) {
        const { value, done } = rest.next();
        if (done) return void (text.ariaBusy = "false");
        shown += value.length;
        text.append(h("span", { class: "block" }, value.split(MARK).map((part, at) => (at % 2 && redacted ? h("mark", {}, part) : prose(part)))));
      }
      if (shown >= wanted) pause();
      else if (place.isConnected) setTimeout(draw);
    }

    function pause() {
      const goOn = () => {
        more.remove();
        text.focus({ preventScroll: true });
        wanted += LENGTH_UNASKED;
        draw();
      };
      const more = h("p", { class: "notice warn" }, h("strong", {}, "You are not seeing all of it. "),
        `These are the first ${number(shown)} characters. `, button("Show more", goOn, { class: "link" }));
      text.ariaBusy = "false";
      place.append(more);
    }

    place.append(text);
    draw();
  });
}
