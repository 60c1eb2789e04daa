// What has happened on devices.

import { badge, deviceLink, h, show, span, table } from "./dom.js";
import { ask, fleet } from "./hub.js";

/**
 * @typedef {object} Event
 * @property {string} time
 * @property {string} device_id
 * @property {string} level
 * @property {string} reason
 * @property {?string} deployment
 * @property {string} message
 */

const SHOWN = 200;

/**
 * @param {Event[]} events
 * @param {boolean} withDevice
 * @returns {HTMLElement}
 */
export function eventTable(events, withDevice) {
  const rows = events.map(({ time, device_id, level, reason, deployment, message }) => [
    h("time", { class: "figure", datetime: time, title: time }, `${span(fleet.now - Date.parse(time))} ago`),
    ...(withDevice ? [deviceLink(device_id)] : []),
    h("span", { class: "figure" }, badge(level === "warning" ? "warning" : "resting", reason)),
    h("span", { class: "message" }, deployment ? `${deployment}: ${message}` : message),
  ]);
  return table(["When", ...(withDevice ? ["Device"] : []), "-What", "Message"], rows, "No events.");
}

/** @returns {import("./hub.js").View} */
export function eventsView() {
  const root = h("div");
  /** @param {URLSearchParams} query */
  async function refresh(query) {
    /** @type {Event[]} */
    const all = await ask("events");
    const onlyWarnings = query.has("warnings");
    const href = onlyWarnings ? "#/events" : "#/events?warnings";
    const toggle = h(
      "a",
      { class: "chip", href, "aria-current": onlyWarnings && "true" },
      badge("warning", "only warnings"),
    );
    const shown = all.filter((event) => !onlyWarnings || event.level === "warning").slice(0, SHOWN);
    const list = h("section", { class: "card" }, h("div", { class: "chips" }, toggle), eventTable(shown, true));
    show(root, h("h1", {}, "Latest events"), list);
  }
  return { root, refresh };
}
