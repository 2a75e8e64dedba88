// Builds and updates elements. A string only ever becomes text, so no caller has to remember to escape it.

/**
 * @typedef {Node | string | number | false | null | undefined} Leaf
 * @typedef {Leaf | Children} Child
 * @typedef {{ [index: number]: Child, length: number }} Children
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} Props
 */

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "circle", "path", "text", "title"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit"];

// Controls, direction marks, and whatever draws as nothing or passes for a space.
const UNSEEN = /((?:(?! )[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]){1,100})/gu;

/** @param {string} characters */
function escape(characters) {
  return Array.from(characters, (own) => `\\u{${own.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}}`).join("");
}

/**
 * Spells out characters that cannot be seen.
 * @param {string} characters
 */
export function escaped(characters) {
  return h("span", { class: "escape", title: "Invisible characters" }, escape(characters));
}

/**
 * The text with what cannot be seen spelled out, for places that take no elements.
 * @param {string} text
 */
export function spelled(text) {
  return text.replace(UNSEEN, escape);
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodes(child) {
  if (child === false || child === null || child === undefined) return [];
  if (child instanceof Node) return [child];
  if (typeof child === "object") return Array.from(child).flatMap(nodes);
  return String(child)
    .split(UNSEEN)
    .map((part, at) => (at % 2 ? escaped(part) : new Text(part)));
}

/**
 * Makes an element. `data-key` is its identity from one `morph` to the next.
 * @param {string} tag
 * @param {Props} [props]
 * @param {...Child} children
 */
export function h(tag, props = {}, ...children) {
  const element = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(props)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, String(value));
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

class Lazy extends HTMLElement {
  /** @type {((place: HTMLElement) => void) | undefined} */
  fill;

  connectedCallback() {
    const { fill } = this;
    this.fill = undefined;
    fill?.(this);
  }
}
customElements.define("lazy-content", Lazy);

/**
 * Content that is too large to build for every `morph`. It is filled in once, when it reaches the page.
 * @param {string} key
 * @param {(place: HTMLElement) => void} fill
 */
export function lazy(key, fill) {
  const element = Object.assign(new Lazy(), { fill, className: "stack" });
  element.dataset.key = key;
  return element;
}

/** @param {Node} node */
function identity(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key") ?? node.classList[0]}` : node.nodeName;
}

/**
 * Gives `parent` these children by changing only what differs, so that focus, a selection and
 * half-typed text outlast a refresh.
 * @param {Element} parent
 * @param {Child} children
 */
export function morph(parent, children) {
  /** @type {Map<string, Node[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    const alike = spare.get(identity(node));
    if (alike) alike.push(node);
    else spare.set(identity(node), [node]);
  }
  const wanted = nodes(children).map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...spare.values()].flat()) parent.removeChild(node);

  // Moving an element blurs it, so the others are placed around the one that has the focus.
  /** @type {Node | null} */
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || (node.parentNode === parent && node.contains(document.activeElement))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (old instanceof Lazy) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // Whether a <details> is open is the reader's choice.
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
  morph(old, [...fresh.childNodes]);
}

/**
 * @param {string} selector
 * @param {ParentNode} [within]
 */
export function focus(selector, within = document) {
  const element = within.querySelector(selector);
  if (element instanceof HTMLElement) element.focus({ preventScroll: selector === "main" });
}

/**
 * A form's handler, which gets the fields that are filled in, with the button that was pressed.
 * @param {(fields: Record<string, string>) => unknown} handle
 * @returns {(event: Event) => void}
 */
export function withFields(handle) {
  return (event) => {
    if (!(event.currentTarget instanceof HTMLFormElement)) return;
    if (event instanceof SubmitEvent) event.preventDefault();
    const data = new FormData(event.currentTarget, event instanceof SubmitEvent ? event.submitter : null);
    handle(Object.fromEntries([...data].filter(([, value]) => value !== "").map(([name, value]) => [name, String(value)])));
  };
}
