// Words for the hub's verdicts. The page judges nothing itself.

import { span } from "./dom.js";
import { fleet } from "./hub.js";

/** @typedef {{ health: string, code: string, deployment: ?string }} Kind */
/** @typedef {Kind & { since: number, is_exact: boolean }} Noted */
/** @typedef {Kind & { message: string }} Problem */

/** The worst first. */
export const HEALTHS = ["failing", "offline", "warning", "unknown", "updating", "resting", "fine"];
const NAMED = 3;

/**
 * @param {{ health: string }} one
 * @returns {number}
 */
export function rank({ health }) {
  return HEALTHS.indexOf(health);
}

/**
 * @param {{ health: string }} one
 * @returns {boolean}
 */
export function needsAttention(one) {
  return rank(one) < HEALTHS.indexOf("unknown");
}

/**
 * @param {Kind} kind
 * @returns {string}
 */
export function nameOf({ code, deployment }) {
  return deployment ? `${deployment} ${code.replace(/^workload-/, "")}` : code;
}

/**
 * @param {Kind[]} problems
 * @returns {string}
 */
export function summary(problems) {
  const more = problems.length > NAMED ? `, and ${problems.length - NAMED} more` : "";
  return problems.slice(0, NAMED).map(nameOf).join(", ") + more || "fine";
}

/**
 * @param {Noted} problem
 * @returns {string}
 */
export function lasting({ since, is_exact }) {
  return `for ${is_exact ? "" : "over "}${span(fleet.now - since)}`;
}
