// Makes elements and words. Text only ever becomes a text node, never markup.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 * @returns {E}
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Makes `old` like `next` in place, so that focus, selection and scrolling survive an update.
 * @param {Node} old
 * @param {Node[]} next
 */
function patchChildren(old, next) {
  next.forEach((node, index) => {
    const there = old.childNodes[index];
    if (!there) {
      old.appendChild(node);
    } else if (there.nodeName !== node.nodeName) {
      there.replaceWith(node);
    } else if (there instanceof Element && node instanceof Element) {
      for (const { name } of [...there.attributes]) if (!node.hasAttribute(name)) there.removeAttribute(name);
      for (const { name, value } of node.attributes)
        if (there.getAttribute(name) !== value) there.setAttribute(name, value);
      patchChildren(there, [...node.childNodes]);
    } else if (there.nodeValue !== node.nodeValue) {
      there.nodeValue = node.nodeValue;
    }
  });
  while (old.childNodes.length > next.length) old.lastChild?.remove();
}

/**
 * What a link stands for, however the page is rearranged.
 * @param {?Element} element
 * @returns {?string}
 */
export function keyOf(element) {
  return element instanceof HTMLAnchorElement ? (element.dataset.key ?? element.getAttribute("href")) : null;
}

/**
 * Focuses the link that stands for `key`, or else no link, so that Enter never opens another.
 * @param {Element} parent
 * @param {?string} key
 */
export function focusOn(parent, key) {
  const links = [...parent.querySelectorAll("a")].filter((link) => key && keyOf(link) === key);
  const found = links.findLast((link) => link.tabIndex === 0) ?? document.querySelector("main");
  found?.focus({ preventScroll: true });
}

/**
 * @param {Element} parent
 * @param {...Child} children
 */
export function show(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? keyOf(document.activeElement) : null;
  patchChildren(parent, [...h("div", {}, ...children).childNodes]);
  if (focused && keyOf(document.activeElement) !== focused) focusOn(parent, focused);
}

/**
 * @param {string} title
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function card(title, ...children) {
  return h("section", { class: "card" }, h("h2", {}, title), ...children);
}

/**
 * A column whose name starts with `-` is left out on a narrow screen.
 * @param {string[]} columns
 * @param {Child[][]} rows
 * @param {string} empty
 * @returns {HTMLElement}
 */
export function table(columns, rows, empty) {
  if (rows.length === 0) return h("p", { class: "muted" }, empty);
  const kinds = columns.map((name) => ({ class: name.startsWith("-") && "wide" }));
  const head = columns.map((name, index) => h("th", { scope: "col", ...kinds[index] }, name.replace(/^-/, "")));
  const body = rows.map((cells) => h("tr", {}, ...cells.map((cell, index) => h("td", kinds[index], cell))));
  return h("table", {}, h("thead", {}, h("tr", {}, ...head)), h("tbody", {}, ...body));
}

/**
 * @param {string} tone
 * @param {string} words
 * @returns {HTMLElement}
 */
export function badge(tone, words) {
  return h("span", { class: "badge" }, h("i", { class: `mark ${tone}` }), words);
}

/**
 * @param {string} id
 * @returns {HTMLElement}
 */
export function deviceLink(id) {
  return h("a", { class: "name", href: `#/device/${encodeURIComponent(id)}` }, id);
}

/**
 * The address of a list with these filters.
 * @param {Record<string, string>} filters
 * @param {string} path
 * @returns {string}
 */
export function listAddress(filters, path = "") {
  const query = new URLSearchParams(Object.entries(filters).filter(([, value]) => value)).toString();
  return query ? `#/${path}?${query}` : `#/${path}`;
}

/**
 * A filter that is in force. Following the link lifts it.
 * @param {string} words
 * @param {string} href
 * @returns {HTMLElement}
 */
export function filterChip(words, href) {
  const about = { "aria-current": "true", "aria-label": `Remove the filter ${words}`, "data-key": `lift ${words}` };
  return h("a", { class: "chip filter", href, ...about }, `${words} ×`);
}

/**
 * In the reader's time zone.
 * @param {number} millis
 * @returns {string}
 */
export function moment(millis) {
  return new Date(millis).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" }).replace(/ \d{4}/, "");
}

/**
 * @param {number} number
 * @param {string} noun
 * @returns {string}
 */
export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/**
 * In its one largest useful unit.
 * @param {number} millis
 * @returns {string}
 */
export function span(millis) {
  const seconds = Math.max(0, Math.round(millis / 1000));
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}
