// The top of the overview: is anything wrong, where, and since when?

import { badge, count, h, listAddress } from "./dom.js";
import { HEALTHS, lasting, nameOf, needsAttention, rank } from "./health.js";
import { fleet } from "./hub.js";

/** @typedef {import("./hub.js").Line} Line */
/** @typedef {{ q: string, state: string, problem: string, by: string, kinds: string }} Filters */

const BUILT_IN = ["arch", "os", "device-id"];
const SHOWN_KINDS = 12;

/**
 * @template T
 * @param {Iterable<T>} items
 * @param {(item: T) => string[]} keysOf
 * @returns {Map<string, T[]>}
 */
export function gather(items, keysOf) {
  /** @type {Map<string, T[]>} */
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) groups.get(key)?.push(item) ?? groups.set(key, [item]);
  }
  return groups;
}

/**
 * @param {Record<string, string>} labels
 * @returns {string[]}
 */
export function ownLabels(labels) {
  return Object.entries(labels).flatMap(([key, value]) => (BUILT_IN.includes(key) ? [] : [`${key}=${value}`]));
}

/**
 * @param {number} number
 * @param {string} one
 * @param {string} several
 * @returns {string | false}
 */
function clause(number, one, several) {
  return number > 0 && `${number.toLocaleString("en")} ${number === 1 ? one : several}`;
}

/**
 * @param {Line[]} all
 * @returns {HTMLElement}
 */
export function headline(all) {
  const devices = count(all.length, "device");
  const halted = fleet.rollouts.filter(([, code]) => code === "rollout-halted").length;
  const unknown = all.filter((line) => line.health === "unknown").length;
  const clauses = [
    clause(all.filter(needsAttention).length, `of ${devices} needs attention`, `of ${devices} need attention`),
    clause(halted, "rollout has halted", "rollouts have halted"),
    clause(fleet.rollouts.length - halted, "rollout has no driver", "rollouts have no driver"),
    clause(fleet.warnings.length, "store is nearly full", "stores are nearly full"),
    clause(unknown, "device’s state is unknown", "devices’ states are unknown"),
  ].filter(Boolean);
  const healths = new Set([
    ...all.map((line) => line.health),
    ...fleet.rollouts.map(([health]) => health),
    fleet.warnings.length > 0 && "warning",
    fleet.doubt && "unknown",
  ]);
  const tone = HEALTHS.slice(0, HEALTHS.indexOf("updating")).find((health) => healths.has(health));
  const calm = all.length ? `Nothing is wrong with ${devices}` : "No device has reported yet";
  const words = clauses.join(", and ") || (fleet.doubt ? "The fleet’s state is unknown" : calm);
  return h("h1", {}, h("i", { class: `mark ${tone ?? (all.length ? "fine" : "resting")}` }), words);
}

/**
 * Where the devices with one problem are: a label that most of them share, and few of the others.
 * @param {Line[]} lines
 * @param {Map<string, Line[]>} byLabel
 * @returns {string}
 */
function whereabouts(lines, byLabel) {
  const shared = [...gather(lines, (line) => ownLabels(line.labels))].filter(
    ([label, own]) => own.length >= 0.8 * lines.length && (byLabel.get(label)?.length ?? 0) <= fleet.devices.size / 2,
  );
  const [label, own] =
    shared.sort(([a], [b]) => (byLabel.get(a)?.length ?? 0) - (byLabel.get(b)?.length ?? 0))[0] ?? [];
  if (lines.length > 2 && label && own) return `${own.length === lines.length ? "all" : "mostly"} at ${label}`;
  const named = lines.slice(0, 3).map((line) => line.id);
  return named.join(", ") + (lines.length > named.length ? ", …" : "");
}

/**
 * A card for each kind of problem, the worst first.
 * @param {Line[]} lines
 * @param {Filters} filters
 * @param {Map<string, Line[]>} byLabel
 * @returns {?HTMLElement}
 */
export function problemCards(lines, filters, byLabel) {
  const cases = lines.flatMap((line) => line.problems.filter(needsAttention).map((one) => ({ ...one, line })));
  cases.sort((a, b) => rank(a) - rank(b) || a.since - b.since);
  const kinds = [...gather(cases, (one) => [nameOf(one)])];
  kinds.sort(([, a], [, b]) => rank(a[0]) - rank(b[0]) || b.length - a.length);
  const shown = filters.kinds ? kinds : kinds.slice(0, SHOWN_KINDS);
  const cards = shown.map(([problem, own]) => {
    const isChosen = filters.problem === problem;
    const href = listAddress({ ...filters, state: "", problem: isChosen ? "" : problem });
    const devices = own.map((one) => one.line);
    return h(
      "a",
      { class: "problem", href, "aria-current": isChosen && "true", "data-key": `problem ${problem}` },
      badge(own[0].health, problem),
      h("b", {}, count(own.length, "device")),
      h("span", { class: "muted" }, whereabouts(devices, byLabel)),
      h("span", { class: "muted" }, `${own.length > 1 ? "the first " : ""}${lasting(own[0])}`),
    );
  });
  const hidden = clause(kinds.length - shown.length, "more kind", "more kinds");
  const more = hidden && h("a", { class: "problem", href: listAddress({ ...filters, kinds: "all" }) }, hidden);
  return cards.length ? h("div", { class: "problems" }, ...cards, more) : null;
}
