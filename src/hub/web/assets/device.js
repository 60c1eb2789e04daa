// All that is known of one device.

import { badge, card, h, listAddress, moment, show, span, table } from "./dom.js";
import { eventTable, extent } from "./events.js";
import { lasting, nameOf, summary } from "./health.js";
import { ask, fleet, Refusal } from "./hub.js";
import { plot } from "./plot.js";

/**
 * @typedef {object} Info The parts of a heartbeat that are shown here.
 * @property {number} interval_s
 * @property {string[]} allow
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
 * @property {import("./health.js").Problem[]} problems
 * @property {{ name: string, health: string, state: string, reason: ?string }[]} deployments
 * @property {[number, ?number, ?number, ?number][]} samples
 * @property {import("./events.js").History} history
 */

const ABSENT = "not here";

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
    ["Uptime", line.is_online && span(info.usage.uptime_s * 1000)],
    ["Agent", line.agent],
    ["Allows", info.allow.join(", ")],
  ];
  return h("dl", {}, ...facts.flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : [])));
}

/**
 * @param {Detail} detail
 * @returns {HTMLElement}
 */
function workloads({ line, info, deployments }) {
  const here = deployments.filter((one) => one.state !== ABSENT);
  const rows = [...here, ...deployments.filter((one) => one.state === ABSENT)].map((deployment) => {
    const { name, health, state, reason } = deployment;
    const own = info.workloads.find((one) => one.name === name);
    const pods = (own?.pods ?? []).map((pod) => {
      const facts = [
        line.is_online ? pod.state : `was ${pod.state}`,
        pod.restarts && `restarted ${pod.restarts}×`,
        ...(pod.ports ?? []),
      ];
      const about = h("span", { class: "muted" }, ` ${facts.filter(Boolean).join(" · ")}`);
      return h("div", {}, pod.replica ? `${pod.name}/${pod.replica}` : pod.name, about);
    });
    return [
      h("span", { class: state === ABSENT ? "muted" : "name" }, name),
      h("span", { class: "figure" }, badge(health, state)),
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
  const { line, info, samples, history } = detail;
  const labels = Object.entries(line.labels).flatMap(([key, value]) =>
    key === "device-id"
      ? []
      : h("a", { class: "chip", href: listAddress({ q: `${key}=${value}` }) }, `${key}=${value}`),
  );
  const problems = detail.problems.map((one) => {
    const noted = line.problems.find((other) => nameOf(other) === nameOf(one));
    const since = noted && h("span", { class: "muted" }, ` ${lasting(noted)}`);
    return h("li", {}, badge(one.health, nameOf(one)), since, h("div", { class: "message" }, one.message));
  });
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
      line.is_online,
    ),
  );
  const seen = line.seen ?? fleet.now;
  const then = line.is_online ? "" : ` as of ${moment(seen)}`;
  const old = !line.is_online && `. All figures are from ${moment(seen)} or before`;
  const filters = { device: line.id };
  const all = h("a", { href: listAddress(filters, "events") }, "Search all its events");
  const events = history.next ? `The latest ${history.events.length} events` : "Events";
  const columns = [card(`Workloads${then}`, workloads(detail)), card(`Inventory${then}`, inventory(detail))];
  return [
    h("h1", {}, h("i", { class: `mark ${line.health}` }), line.id),
    h("p", { class: "muted lead" }, `${summary(line.problems)} · last heard ${span(fleet.now - seen)} ago`, old),
    h("div", { class: "chips" }, ...labels),
    h("div", {}, problems.length > 0 && h("ul", { class: "card troubled" }, ...problems)),
    h("div", { class: line.is_online ? "plots" : "plots old" }, ...figures),
    h("div", { class: "columns" }, ...columns),
    card(events, eventTable(history.events, filters), h("p", { class: "pages" }, all), extent(history)),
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
