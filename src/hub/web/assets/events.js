// What has happened on devices.

import { badge, count, deviceLink, filterChip, h, listAddress, moment, show, span, table } from "./dom.js";
import { ask, fleet, Refusal } from "./hub.js";

/**
 * @typedef {object} Event
 * @property {string} time
 * @property {string} device_id
 * @property {string} level
 * @property {string} reason
 * @property {?string} deployment
 * @property {string} message
 */

/**
 * @typedef {object} History
 * @property {Event[]} events The latest first.
 * @property {number} matching
 * @property {?string} next What the next page is before.
 * @property {?number} cut_before
 * @property {boolean} is_loaded
 */

/**
 * @param {Event[]} events
 * @param {Record<string, string>} filters
 * @returns {HTMLElement}
 */
export function eventTable(events, filters) {
  const rows = events.map(({ time, device_id, level, reason, deployment, message }) => {
    const millis = Date.parse(time);
    const href = deployment && listAddress({ ...filters, deployment }, "events");
    return [
      h("time", { class: "figure", datetime: time, title: `${span(fleet.now - millis)} ago` }, moment(millis)),
      ...(filters.device ? [] : [deviceLink(device_id)]),
      h("span", { class: "figure" }, badge(level === "warning" ? "warning" : "resting", reason)),
      h("span", { class: "message" }, href && h("a", { href }, deployment), href && ": ", message),
    ];
  });
  return table(["When", ...(filters.device ? [] : ["Device"]), "What", "Message"], rows, "No events.");
}

/**
 * What the list leaves out.
 * @param {History} history
 * @returns {HTMLElement}
 */
export function extent({ cut_before, is_loaded }) {
  const cut = cut_before ? ` Some from before ${moment(cut_before)} are gone.` : "";
  const words = `Each device’s last 200 events are kept for 7 days.${cut}`;
  return h("p", { class: "muted" }, is_loaded ? words : "The hub has not read all events yet.");
}

/** @returns {import("./hub.js").View} */
export function eventsView() {
  const [title, chips, list] = [h("div"), h("div", { class: "chips" }), h("div")];
  const inputs = ["device", "deployment"].map((name) =>
    h("input", { type: "search", name, placeholder: `Any ${name}`, "aria-label": `Only this ${name}` }),
  );
  const form = h("form", { class: "tools" }, ...inputs, h("button", {}, "Filter"));
  const root = h("div", {}, title, h("section", { class: "card" }, form, chips, list));
  /** @type {Record<string, string>} */
  let filters = {};
  let page = "";

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const typed = Object.fromEntries(inputs.map((input) => [input.name, input.value.trim()]));
    location.assign(listAddress({ ...filters, ...typed }, "events"));
  });

  /** @param {URLSearchParams} query */
  async function refresh(query) {
    const [device, deployment, before] = ["device", "deployment", "before"].map((name) => query.get(name) ?? "");
    const earlier = filters;
    filters = { device, deployment, warnings: query.has("warnings") ? "only" : "" };
    for (const input of inputs) if (filters[input.name] !== earlier[input.name]) input.value = filters[input.name];
    /** @type {(changes: Record<string, string>) => string} */
    const address = (changes) => listAddress({ ...filters, ...changes }, "events");
    const href = address({ warnings: filters.warnings ? "" : "only" });
    const toggle = { class: "chip", href, "aria-current": filters.warnings ? "true" : null, "data-key": "warnings" };
    show(
      chips,
      h("a", toggle, badge("warning", "only warnings"), filters.warnings && " ×"),
      device && filterChip(`device ${device}`, address({ device: "" })),
      deployment && filterChip(`deployment ${deployment}`, address({ deployment: "" })),
    );
    try {
      /** @type {History} */
      const history = await ask(`events?${query}`);
      const pages = [
        before && h("a", { class: "chip", href: address({}) }, "Latest"),
        history.next &&
          h("a", { class: "chip", href: address({ before: history.next }), "data-key": "older" }, "Older"),
      ];
      const shown = history.events.length < history.matching ? `${history.events.length} of ` : "";
      show(title, h("h1", {}, shown + count(history.matching, "event")));
      show(list, eventTable(history.events, filters), h("div", { class: "chips pages" }, ...pages), extent(history));
    } catch (error) {
      if (!(error instanceof Refusal) || error.status !== 400) throw error;
      show(title, h("h1", {}, "Events"));
      show(list, h("p", { class: "hint" }, error.message));
    }
    if (before !== page) scrollTo(0, 0);
    page = before;
  }
  return { root, refresh };
}
