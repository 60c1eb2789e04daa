// Finds the devices for what was typed. The hub reads a selector, so that its grammar is fleetctl's.

import { nameOf } from "./health.js";
import { ask, fleet, Refusal } from "./hub.js";

/** @typedef {import("./hub.js").Line} Line */

/**
 * @param {Line[]} all
 * @param {string} text
 * @returns {Line[]}
 */
function containing(all, text) {
  const word = text.trim().toLowerCase();
  /** @type {(line: Line) => string[]} */
  const words = ({ id, agent, problems, labels }) => [
    id,
    agent ?? "",
    ...problems.flatMap((one) => [nameOf(one), one.code]),
    ...Object.entries(labels).flatMap(([key, value]) => (key === "device-id" ? [] : `${key}=${value}`)),
  ];
  return word ? all.filter((line) => words(line).some((own) => own.toLowerCase().includes(word))) : all;
}

export class Search {
  error = "";
  note = "";
  #asked = "";
  #refusal = "";
  /** @type {Set<string>} */
  #found = new Set();

  /**
   * @param {Line[]} all
   * @param {string} text
   * @returns {Promise<Line[]>}
   */
  async narrow(all, text) {
    this.error = this.note = "";
    const isSelector = /[=!<>(),*]/.test(text) || all.some((line) => Object.hasOwn(line.labels, text.trim()));
    if (!isSelector) return containing(all, text);
    const key = `${fleet.roster} ${text}`;
    if (key !== this.#asked) {
      try {
        this.#found = new Set(await ask(`select?selector=${encodeURIComponent(text)}`));
        this.#refusal = "";
      } catch (error) {
        if (!(error instanceof Refusal) || error.status >= 500 || error.status === 401) throw error;
        this.#found.clear();
        this.#refusal = error.message;
      }
      this.#asked = key;
    }
    const exact = all.filter((line) => this.#found.has(line.id));
    const partial = exact.length ? [] : containing(all, text);
    if (partial.length) this.note = "No label is exactly that, so these are the devices that contain it.";
    else this.error = this.#refusal;
    return partial.length ? partial : this.error ? all : exact;
  }
}
