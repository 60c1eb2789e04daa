// A square for each device. They are kept between updates, since there may be twenty thousand.

import { count, focusOn, h } from "./dom.js";
import { rank, summary } from "./health.js";

/** @typedef {import("./hub.js").Line} Line */

/** More values of a label than this make no groups. */
export const MAX_GROUPS = 40;
/** More squares than this take a browser seconds to lay out. */
const MAX_CELLS = 20000;
/** Of a fleet that is larger, so many of the devices that are not fine get one. */
const WORST_CELLS = 3000;

/**
 * @param {Line[]} lines In order of id.
 * @returns {Line[]} Those that get a square, in the same order.
 */
export function drawable(lines) {
  if (lines.length <= MAX_CELLS) return lines;
  const notFine = lines.filter((line) => line.health !== "fine");
  const worstFirst = [...notFine].sort((a, b) => rank(a) - rank(b));
  const worst = new Set(worstFirst.slice(0, WORST_CELLS));
  return notFine.filter((line) => worst.has(line));
}

export class Grid {
  root = h("div", { class: "grid" });
  /** @type {Map<string, HTMLAnchorElement>} */
  #cells = new Map();
  /** @type {WeakMap<HTMLElement, Line>} */
  #drawn = new WeakMap();
  #layout = "";
  /** The one square that Tab stops at. Arrows move it. @type {?HTMLElement} */
  #stop = null;

  constructor() {
    this.root.addEventListener("keydown", (event) => this.#move(event));
    this.root.addEventListener("focusin", (event) => this.#rest(/** @type {HTMLElement} */ (event.target), false));
  }

  /**
   * @param {Line[]} lines In order of id.
   * @param {string} by The label to group by, if any.
   * @param {string} layout Differs whenever the lines or their groups do.
   */
  show(lines, by, layout) {
    if (layout !== this.#layout) this.#arrange(lines, by);
    this.#layout = layout;
    for (const line of lines) {
      const cell = this.#cells.get(line.id);
      const before = cell && this.#drawn.get(cell);
      if (!cell || before === line) continue;
      this.#drawn.set(cell, line);
      const title = `${line.id}: ${summary(line.problems)}`;
      if (before?.health !== line.health) cell.className = `mark ${line.health}`;
      if (cell.title !== title) cell.title = title;
    }
  }

  /**
   * @param {Line[]} lines
   * @param {string} by
   */
  #arrange(lines, by) {
    const [old, hadFocus] = [this.#cells, this.root.contains(document.activeElement)];
    /** @type {Map<string, HTMLElement>} */
    const groups = new Map();
    this.#cells = new Map();
    for (const { id, labels } of lines) {
      const name = !by ? "" : Object.hasOwn(labels, by) ? `${by}=${labels[by]}` : `no ${by}`;
      const group = groups.get(name) ?? h("div", { class: "cells" });
      const cell = old.get(id) ?? h("a", { href: `#/device/${encodeURIComponent(id)}`, tabindex: -1 });
      groups.set(name, group);
      this.#cells.set(id, cell);
      group.append(cell);
    }
    const sections = [...groups].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    const size = lines.length > 2000 ? "tiny" : lines.length > 300 ? "small" : "large";
    this.root.className = `grid ${size}${by ? " grouped" : ""}`;
    this.root.replaceChildren(
      ...sections.map(([name, cells]) =>
        h("div", {}, name && h("h3", {}, name, h("small", {}, count(cells.childElementCount, "device"))), cells),
      ),
    );
    const stays = this.root.contains(this.#stop);
    this.#rest(stays ? this.#stop : this.root.querySelector("a"), hadFocus && stays);
    if (hadFocus && !stays) focusOn(this.root, null);
  }

  /**
   * @param {?HTMLElement} cell
   * @param {boolean} takesFocus
   */
  #rest(cell, takesFocus) {
    if (this.#stop) this.#stop.tabIndex = -1;
    this.#stop = cell;
    if (cell) cell.tabIndex = 0;
    if (takesFocus) cell?.focus();
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    const all = [...this.root.querySelectorAll("a")];
    const at = all.indexOf(/** @type {HTMLAnchorElement} */ (event.target));
    const row = all[at]?.parentElement;
    if (!row) return;
    const across = getComputedStyle(row).gridTemplateColumns.split(" ").length;
    /** @type {Record<string, number | undefined>} */
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across, Home: -at, End: all.length };
    const step = steps[event.key];
    if (step === undefined) return;
    event.preventDefault();
    this.#rest(all[Math.max(0, Math.min(all.length - 1, at + step))], true);
  }
}
