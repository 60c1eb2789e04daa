// Is the fleet all right, and if not, where? Every filter is in the address, so a view can be shared.

import { rolloutCards } from "./deployments.js";
import { badge, card, count, deviceLink, filterChip, h, listAddress, show, span, table } from "./dom.js";
import { drawable, Grid, MAX_GROUPS } from "./grid.js";
import { HEALTHS, lasting, nameOf, summary } from "./health.js";
import { fleet } from "./hub.js";
import { Search } from "./search.js";
import { gather, headline, ownLabels, problemCards } from "./summary.js";

/** @typedef {import("./hub.js").Line} Line */
/** @typedef {import("./summary.js").Filters} Filters */

const PAGE = 50;
const TYPING_MS = 150;

/**
 * @param {Line[]} lines
 * @param {Filters} filters
 * @returns {HTMLElement[]}
 */
function chips(lines, filters) {
  const byHealth = gather(lines, (line) => [line.health]);
  const states = HEALTHS.filter((health) => byHealth.has(health) || health === filters.state).map((health) => {
    const isChosen = filters.state === health;
    const href = listAddress({ ...filters, problem: "", state: isChosen ? "" : health });
    const words = `${(byHealth.get(health)?.length ?? 0).toLocaleString("en")} ${health}`;
    const about = { "aria-current": isChosen && "true", "data-key": `state ${health}` };
    return h("a", { class: "chip", href, ...about }, badge(health, words), isChosen && " ×");
  });
  const lifted = listAddress({ ...filters, problem: "" });
  return filters.problem ? [filterChip(`only ${filters.problem}`, lifted), ...states] : states;
}

/**
 * @param {Line} line
 * @returns {import("./dom.js").Child[]}
 */
function row(line) {
  /** @type {(value: ?number, unit: string) => string} */
  const figure = (value, unit) => (value === null || !line.is_online ? "–" : `${Math.round(value)}${unit}`);
  return [
    deviceLink(line.id),
    badge(line.health, summary(line.problems)),
    h("span", { class: "figure muted" }, line.problems.length > 0 && lasting(line.problems[0])),
    h("span", { class: "figure" }, line.seen === null ? "–" : `${span(fleet.now - line.seen)} ago`),
    figure(line.cpu, "%"),
    figure(line.memory, "%"),
    figure(line.temperature, "°C"),
    h("span", { class: "muted" }, ownLabels(line.labels).join("  ")),
  ];
}

/** @returns {import("./hub.js").View} */
export function overview() {
  const [title, top, rollouts, list] = [h("div"), h("div"), h("div"), h("div")];
  const [chipRow, undrawn] = [h("div", { class: "chips" }), h("p", { class: "hint muted" })];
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
    title,
    top,
    rollouts,
    h("section", { class: "card" }, tools, hint, chipRow, grid.root, undrawn),
    list,
    more,
  );

  /** @type {Filters} */
  let filters = { q: "", state: "", problem: "", by: "", kinds: "" };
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
    const [q, state, problem, by, kinds] = ["q", "state", "problem", "by", "kinds"].map(
      (name) => query.get(name) ?? "",
    );
    if (q !== filters.q && !typing) input.value = q;
    filters = { q, state, problem, by, kinds };
    if (roster.of !== fleet.roster) {
      const byLabel = gather(fleet.devices.values(), (line) => ownLabels(line.labels));
      const ids = [...fleet.devices.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
      roster = { of: fleet.roster, ids, byLabel };
    }
    const all = roster.ids.map((id) => fleet.devices.get(id)).filter((line) => line !== undefined);
    // What needs no answer from the hub comes first, so that it is shown when there is none.
    show(title, headline(all), ...fleet.warnings.map((words) => h("p", { class: "card" }, badge("warning", words))));
    const found = await search.narrow(all, q);
    const lines = found.filter(
      (line) => (!state || line.health === state) && (!problem || line.problems.some((one) => nameOf(one) === problem)),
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
    hint.classList.toggle("muted", search.error === "");
    show(hint, search.error || search.note);
    show(top, problemCards(found, filters, roster.byLabel));
    show(chipRow, ...chips(found, filters));
    const drawn = drawable(lines);
    grid.show(
      drawn,
      grouping,
      `${fleet.roster} ${grouping} ${drawn.length === all.length || drawn.map((line) => line.id)}`,
    );
    const tooMany = `Among so many, only the worst get a square: ${count(drawn.length, "device")}. Search to see others.`;
    show(undrawn, drawn.length < lines.length && tooMany);

    const byHealth = gather(lines, (line) => [line.health]);
    const worst = HEALTHS.flatMap((health) => byHealth.get(health)?.slice(0, limit) ?? []).slice(0, limit);
    const caption =
      worst.length < lines.length
        ? `${worst.length} of ${count(lines.length, "device")}, the worst first`
        : count(lines.length, "device");
    const empty = all.length ? "No device matches." : "On a device, “fleet-agent doctor” tells why it isn’t here.";
    const columns = ["Device", "State", "Since", "-Seen", "-CPU", "-Memory", "-Temp", "-Labels"];
    const everything = h("a", { href: listAddress({ by }) }, `Show all ${count(all.length, "device")}`);
    const lift = lines.length < all.length && h("p", {}, everything);
    show(list, card(caption, table(columns, worst.map(row), empty), lift));
    more.hidden = worst.length === lines.length;
    show(rollouts, ...(await rolloutCards()));
  }
  return { root, refresh };
}
