// All that is known of one device.

import { badge, card, h, listAddress, show, span, table } from "./dom.js";
import { eventTable } from "./events.js";
import { ask, fleet, Refusal } from "./hub.js";
import { plot } from "./plot.js";

/**
 * @typedef {object} Info The parts of a heartbeat that are shown here.
 * @property {number} interval_s
 * @property {string[]} allow
 * @property {{ code: string, message: string }[]} conditions
 * @property {{ state: string, reason?: string }} [upgrade]
 * @property {{ disk_mib: number, uptime_s: number }} usage
 * @property {{ hostname: string, model?: string, os: string, kernel: string, arch: string, cpus: number,
 *   memory_mib: number, disk_mib: number, addresses: string[] }} inventory
 * @property {{ name: string, spec?: string, running?: string,
 *   pods?: { name: string, replica?: number, state: string, restarts?: number, ports?: string[] }[] }[]} workloads
 */

/**
 * @typedef {object} Detail
 * @property {import("./hub.js").Line} line
 * @property {Info} info
 * @property {{ name: string, state: string, reason: ?string }[]} deployments
 * @property {[number, ?number, ?number, ?number][]} samples
 * @property {import("./events.js").Event[]} events
 */

const ABSENT = "not here";

/** @type {[string, string[]][]} */
const TONES = [
  ["fine", ["running", "done"]],
  ["failing", ["degraded", "rolled-back", "refused", "ahead"]],
  ["warning", ["retrying", "unmanaged", "unknown"]],
  ["offline", ["offline"]],
  ["updating", ["pending", "pulling", "starting", "on-probation", "waiting", "removing", "deferred"]],
];

/**
 * @param {number} mib
 * @returns {string}
 */
function size(mib) {
  return mib < 1024 ? `${mib} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

/**
 * @param {Detail} detail
 * @returns {HTMLElement}
 */
function inventory({ line, info }) {
  const { hostname, model, os, kernel, arch, cpus, memory_mib, disk_mib, addresses } = info.inventory;
  const facts = [
    ["Host name", hostname],
    ["Model", model],
    ["System", os],
    ["Kernel", `${kernel} ${arch}`.trim()],
    ["Addresses", addresses.join(", ")],
    ["CPUs", String(cpus)],
    ["Memory", size(memory_mib)],
    ["Disk", `${size(info.usage.disk_mib)} used of ${size(disk_mib)}`],
    ["Uptime", span(info.usage.uptime_s * 1000)],
    ["Agent", line.agent],
    ["Allows", info.allow.join(", ")],
  ];
  return h("dl", {}, ...facts.flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : [])));
}

/**
 * @param {Detail} detail
 * @returns {HTMLElement}
 */
function workloads({ info, deployments }) {
  const here = deployments.filter((one) => one.state !== ABSENT);
  const rows = [...here, ...deployments.filter((one) => one.state === ABSENT)].map(({ name, state, reason }) => {
    const own = info.workloads.find((one) => one.name === name);
    const pods = (own?.pods ?? []).map((pod) => {
      const facts = [pod.state, pod.restarts && `restarted ${pod.restarts}×`, ...(pod.ports ?? [])];
      const about = h("span", { class: "muted" }, ` ${facts.filter(Boolean).join(" · ")}`);
      return h("div", {}, pod.replica ? `${pod.name}/${pod.replica}` : pod.name, about);
    });
    return [
      h("span", { class: state === ABSENT ? "muted" : "name" }, name),
      h(
        "span",
        { class: "figure" },
        badge(TONES.find(([, states]) => states.includes(state))?.[0] ?? "resting", state),
      ),
      h("span", { class: "figure" }, own?.running ?? own?.spec ?? ""),
      h("div", { class: "message" }, reason && h("div", { class: state === ABSENT && "muted" }, reason), ...pods),
    ];
  });
  return table(["Deployment", "State", "-Spec", "Details"], rows, "No deployments.");
}

/**
 * @param {Detail} detail
 * @returns {import("./dom.js").Child[]}
 */
function page(detail) {
  const { line, info, samples, events } = detail;
  const labels = Object.entries(line.labels).flatMap(([key, value]) =>
    key === "device-id"
      ? []
      : h("a", { class: "chip", href: listAddress({ q: `${key}=${value}` }) }, `${key}=${value}`),
  );
  const upgrade = info.upgrade?.reason ? [{ code: `upgrade ${info.upgrade.state}`, message: info.upgrade.reason }] : [];
  const conditions = [...info.conditions, ...upgrade].map(({ code, message }) =>
    h("li", {}, badge("warning", code), h("span", { class: "message" }, ` ${message}`)),
  );
  const figures = [
    ["CPU", "%"],
    ["Memory", "%"],
    ["Temperature", "°C"],
  ].map(([title, unit], index) =>
    plot(
      title,
      unit,
      samples.map((sample) => [sample[0], sample[index + 1]]),
      info.interval_s * 3 + 2,
    ),
  );
  const summary = `${line.problems.join(", ") || "Fine"} · last heard ${span(fleet.now - line.seen)} ago`;
  return [
    h("h1", {}, h("i", { class: `mark ${line.health}` }), line.id),
    h("p", { class: "muted lead" }, summary),
    h("div", { class: "chips" }, ...labels),
    h("div", {}, conditions.length > 0 && card("Conditions", h("ul", { class: "troubled" }, ...conditions))),
    h("div", { class: "plots" }, ...figures),
    h("div", { class: "columns" }, card("Workloads", workloads(detail)), card("Inventory", inventory(detail))),
    card("Latest events", eventTable(events, false)),
  ];
}

/**
 * @param {string} id As the address has it.
 * @returns {import("./hub.js").View}
 */
export function deviceView(id) {
  const root = h("div");
  async function refresh() {
    try {
      show(root, ...page(await ask(`devices/${id.replace(/[^\w-]/g, "~")}`)));
    } catch (error) {
      if (!(error instanceof Refusal) || error.status !== 404) throw error;
      show(root, h("h1", {}, "This fleet has no such device"), h("p", {}, h("a", { href: "#/" }, "See all devices")));
    }
  }
  return { root, refresh };
}
