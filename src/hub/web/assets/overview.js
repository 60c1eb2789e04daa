// Is the fleet all right, and if not, where? Every filter is in the address, so a view can be shared.

import { rolloutCards } from "./deployments.js";
import { badge, card, count, deviceLink, h, listAddress, show, span, table } from "./dom.js";
import { Grid, MAX_GROUPS } from "./grid.js";
import { ask, fleet, Refusal } from "./hub.js";

/** @typedef {import("./hub.js").Line} Line */
/** @typedef {{ q: string, state: string, problem: string, by: string }} Filters */

/** The worst first. */
const HEALTHS = ["failing", "offline", "warning", "updating", "resting", "fine"];
const TROUBLES = HEALTHS.slice(0, 3);
const BUILT_IN = ["arch", "os", "device-id"];
const PAGE = 50;
const SHOWN_PROBLEMS = 6;
const TYPING_MS = 150;

/**
 * @template T
 * @param {Iterable<T>} items
 * @param {(item: T) => string[]} keysOf
 * @returns {Map<string, T[]>}
 */
function gather(items, keysOf) {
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
function ownLabels(labels) {
  return Object.entries(labels).flatMap(([key, value]) => (BUILT_IN.includes(key) ? [] : [`${key}=${value}`]));
}

/**
 * @param {Line[]} all
 * @returns {HTMLElement}
 */
function verdict(all) {
  const troubled = all.filter((line) => TROUBLES.includes(line.health));
  const tone = TROUBLES.find((health) => troubled.some((line) => line.health === health)) ?? "fine";
  const words = troubled.length
    ? `${troubled.length.toLocaleString("en")} of ${count(all.length, "device")} need${troubled.length === 1 ? "s" : ""} attention`
    : all.length
      ? `Nothing is wrong with ${count(all.length, "device")}`
      : "No device has reported yet";
  return h("h1", {}, h("i", { class: `mark ${all.length ? tone : "resting"}` }), words);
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
 * @param {Line[]} lines
 * @param {Filters} filters
 * @param {Map<string, Line[]>} byLabel
 * @returns {?HTMLElement}
 */
function problems(lines, filters, byLabel) {
  const troubled = lines.filter((line) => TROUBLES.includes(line.health));
  const all = [...gather(troubled, (line) => line.problems.slice(0, 1))].sort(([, a], [, b]) => b.length - a.length);
  const items = all.slice(0, SHOWN_PROBLEMS).map(([problem, own]) => {
    const isChosen = filters.problem === problem;
    const href = listAddress({ ...filters, state: "", problem: isChosen ? "" : problem });
    return h(
      "a",
      { class: "problem", href, "aria-current": isChosen && "true" },
      badge(own[0].health, problem),
      h("b", {}, count(own.length, "device")),
      h("span", { class: "muted" }, whereabouts(own, byLabel)),
    );
  });
  return items.length ? h("div", { class: "problems" }, ...items) : null;
}

/**
 * @param {Line[]} lines
 * @param {Filters} filters
 * @returns {HTMLElement[]}
 */
function chips(lines, filters) {
  const byHealth = gather(lines, (line) => [line.health]);
  return HEALTHS.filter((health) => byHealth.has(health) || health === filters.state).map((health) => {
    const isChosen = filters.state === health;
    const href = listAddress({ ...filters, problem: "", state: isChosen ? "" : health });
    const words = `${(byHealth.get(health)?.length ?? 0).toLocaleString("en")} ${health}`;
    return h("a", { class: "chip", href, "aria-current": isChosen && "true" }, badge(health, words));
  });
}

/**
 * @param {Line} line
 * @returns {import("./dom.js").Child[]}
 */
function row(line) {
  const isHeard = line.health !== "offline" && !line.problems.includes("stopped");
  /** @type {(value: ?number, unit: string) => string} */
  const figure = (value, unit) => (value === null || !isHeard ? "–" : `${Math.round(value)}${unit}`);
  return [
    deviceLink(line.id),
    badge(line.health, line.problems.join(", ") || "fine"),
    h("span", { class: "figure" }, `${span(fleet.now - line.seen)} ago`),
    figure(line.cpu, "%"),
    figure(line.memory, "%"),
    figure(line.temperature, "°C"),
    h("span", { class: "muted" }, ownLabels(line.labels).join("  ")),
  ];
}

/** Finds the devices for what was typed. The hub reads a selector, so that its grammar is fleetctl's. */
class Search {
  error = "";
  #asked = "";
  /** @type {Set<string>} */
  #found = new Set();

  /**
   * @param {Line[]} all
   * @param {string} text
   * @returns {Promise<Line[]>}
   */
  async narrow(all, text) {
    const word = text.trim().toLowerCase();
    if (!/[=!<>(),*]/.test(text) && !all.some((line) => Object.hasOwn(line.labels, text.trim()))) {
      this.error = this.#asked = "";
      /** @type {(line: Line) => string[]} */
      const words = (line) => [line.id, ...line.problems, ...ownLabels(line.labels)];
      return word ? all.filter((line) => words(line).some((own) => own.toLowerCase().includes(word))) : all;
    }
    const key = `${fleet.roster} ${text}`;
    if (key !== this.#asked) {
      try {
        this.#found = new Set(await ask(`select?selector=${encodeURIComponent(text)}`));
        this.error = "";
      } catch (error) {
        if (!(error instanceof Refusal) || error.status >= 500 || error.status === 401) throw error;
        this.error = error.message;
      }
      this.#asked = key;
    }
    return this.error ? all : all.filter((line) => this.#found.has(line.id));
  }
}

/** @returns {import("./hub.js").View} */
export function overview() {
  const [top, chipRow, rollouts, list] = [h("div"), h("div", { class: "chips" }), h("div"), h("div")];
  const placeholder = "Search, or a selector such as site=paris,tier!=lab";
  const input = h("input", {
    type: "search",
    placeholder,
    "aria-label": "Search devices",
    "aria-describedby": "hint",
    spellcheck: "false",
  });
  const groupBy = h("select", { "aria-label": "Group by label" });
  const [hint, more] = [
    h("p", { id: "hint", class: "hint", role: "status" }),
    h("button", { class: "more" }, "Show more"),
  ];
  const [grid, search] = [new Grid(), new Search()];
  const tools = h("div", { class: "tools" }, input, groupBy);
  const root = h(
    "div",
    {},
    top,
    rollouts,
    h("section", { class: "card" }, tools, hint, chipRow, grid.root),
    list,
    more,
  );

  /** @type {Filters} */
  let filters = { q: "", state: "", problem: "", by: "" };
  let [limit, typing] = [PAGE, 0];
  let roster = { of: -1, ids: [""], byLabel: gather(/** @type {Line[]} */ ([]), () => []) };

  input.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      typing = 0;
      if (root.isConnected) location.replace(listAddress({ ...filters, q: input.value }));
    }, TYPING_MS);
  });
  groupBy.addEventListener("change", () => location.assign(listAddress({ ...filters, by: groupBy.value })));
  more.addEventListener("click", () => {
    limit *= 2;
    dispatchEvent(new HashChangeEvent("hashchange"));
  });

  /** @param {URLSearchParams} query */
  async function refresh(query) {
    const [q, state, problem, by] = ["q", "state", "problem", "by"].map((name) => query.get(name) ?? "");
    if (q !== filters.q && !typing) input.value = q;
    filters = { q, state, problem, by };
    if (roster.of !== fleet.roster) {
      const byLabel = gather(fleet.devices.values(), (line) => ownLabels(line.labels));
      const ids = [...fleet.devices.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
      roster = { of: fleet.roster, ids, byLabel };
    }
    const all = roster.ids.flatMap((id) => fleet.devices.get(id) ?? []);
    const [found, cards] = await Promise.all([search.narrow(all, q), rolloutCards()]);
    const lines = found.filter(
      (line) => (!state || line.health === state) && (!problem || line.problems.includes(problem)),
    );

    const keys = gather(roster.byLabel.keys(), (label) => [label.split("=")[0]]);
    const choices = [...keys].flatMap(([key, values]) => (values.length <= MAX_GROUPS ? [key] : [])).sort();
    show(
      groupBy,
      h("option", { value: "" }, "No groups"),
      ...choices.map((key) => h("option", { value: key }, `By ${key}`)),
    );
    const grouping = choices.includes(by) ? by : "";
    if (groupBy.value !== grouping) groupBy.value = grouping;
    input.ariaInvalid = String(search.error !== "");
    show(hint, search.error);
    show(top, verdict(all), problems(found, filters, roster.byLabel));
    show(rollouts, ...cards);
    show(chipRow, ...chips(found, filters));
    grid.show(
      lines,
      grouping,
      `${fleet.roster} ${grouping} ${lines.length === all.length || lines.map((line) => line.id)}`,
    );

    const byHealth = gather(lines, (line) => [line.health]);
    const worst = HEALTHS.flatMap((health) => byHealth.get(health)?.slice(0, limit) ?? []).slice(0, limit);
    const title =
      worst.length < lines.length
        ? `${worst.length} of ${count(lines.length, "device")}, the worst first`
        : count(lines.length, "device");
    const empty = all.length ? "No device matches." : "On a device, “fleet-agent doctor” tells why it isn’t here.";
    show(
      list,
      card(title, table(["Device", "State", "Seen", "-CPU", "-Memory", "-Temp", "-Labels"], worst.map(row), empty)),
    );
    more.hidden = worst.length === lines.length;
  }
  return { root, refresh };
}
