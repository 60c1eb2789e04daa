// Deployments, and their rollouts wave by wave.

import { badge, count, deviceLink, h, listAddress, show, svg } from "./dom.js";
import { ask } from "./hub.js";

/**
 * @typedef {object} Tally
 * @property {{ phase: string, state: string, count: number }[]} counts
 * @property {{ id: string, state: string, reason: ?string }[]} troubled
 */

/**
 * @typedef {object} Deployment
 * @property {string} name
 * @property {string} selector
 * @property {string} version
 * @property {string[]} images
 * @property {{ name: string, instances: number }[]} services
 * @property {?Tally} tally
 * @property {?{ state: string, driven: boolean, waves: { wave: string, begun: boolean, tally: Tally }[] }} rollout
 * @property {?string} halted
 */

/** @type {Record<string, string>} */
const TONES = {
  done: "fine",
  held: "resting",
  working: "updating",
  offline: "offline",
  struggling: "warning",
  failed: "failing",
};

/**
 * @param {Tally} tally
 * @param {string} empty
 * @returns {HTMLElement}
 */
function bar({ counts }, empty) {
  const total = counts.reduce((sum, one) => sum + one.count, 0);
  // One device in thousands must still be seen.
  const widths = counts.map((one) => Math.max(one.count, total / 100));
  const parts = counts.map((one, index) => {
    const x = widths.slice(0, index).reduce((sum, width) => sum + width, 0);
    return svg("rect", { class: TONES[one.phase], x, width: widths[index], height: 1 });
  });
  const viewBox = `0 0 ${widths.reduce((sum, width) => sum + width, 0) || 1} 1`;
  const words = counts.map((one) => `${one.count.toLocaleString("en")} ${one.state}`).join(", ");
  const picture = svg("svg", { class: "bar", viewBox, preserveAspectRatio: "none", "aria-hidden": "true" }, ...parts);
  return h("div", {}, picture, h("p", { class: "muted" }, words || empty));
}

/**
 * @param {Deployment} deployment
 * @returns {?HTMLElement}
 */
function standing({ rollout, halted, tally, name }) {
  if (halted !== null || rollout?.state === "halted") return badge("failing", "rollout halted");
  if (!rollout) return tally?.troubled.length ? badge("warning", "not on every device") : null;
  if (rollout.state !== "running") return badge("resting", rollout.state);
  const resume = `no driver: run fleetctl rollout resume ${tally ? name : "--agent"}`;
  return rollout.driven ? badge("updating", "rolling out") : badge("warning", resume);
}

/**
 * @param {Deployment} deployment
 * @returns {HTMLElement}
 */
function deploymentCard(deployment) {
  const { name, selector, version, images, services, tally, rollout, halted } = deployment;
  const waves = rollout?.waves.map((one, index) =>
    h(
      "li",
      {},
      h("h3", {}, `Wave ${index + 1}`, h("small", {}, one.wave)),
      bar(one.tally, one.begun ? "no further device" : "not begun"),
    ),
  );
  const troubled = (rollout ? rollout.waves.flatMap((one) => one.tally.troubled) : (tally?.troubled ?? [])).map((one) =>
    h("li", {}, deviceLink(one.id), ` ${one.state}`, one.reason && h("span", { class: "muted" }, `: ${one.reason}`)),
  );
  const facts = [
    version,
    ...images,
    ...services.map((one) => `service ${one.name}: ${count(one.instances, "instance")}`),
  ];
  const devices = h("a", { href: listAddress({ q: selector }) }, selector === "*" ? "every device" : selector);
  return h(
    "section",
    { class: "card deployment" },
    h("div", { class: "title" }, h("h2", {}, name), standing(deployment)),
    h("p", { class: "muted" }, devices, ` · ${facts.join(" · ")}`),
    halted && h("p", {}, halted),
    waves && rollout?.state !== "staged" ? h("ol", { class: "waves" }, ...waves) : tally && bar(tally, "on no device"),
    troubled.length > 0 && h("ul", { class: "troubled" }, ...troubled),
  );
}

/**
 * Those that are rolling out, or were halted.
 * @returns {Promise<HTMLElement[]>}
 */
export async function rolloutCards() {
  return /** @type {Deployment[]} */ (await ask("rollouts")).map(deploymentCard);
}

/** @returns {import("./hub.js").View} */
export function deploymentsView() {
  const root = h("div");
  async function refresh() {
    /** @type {Deployment[]} */
    const all = await ask("deployments");
    const none = all.length === 0 && h("p", { class: "muted" }, "“fleetctl apply -f FILE” makes one.");
    const first = all.filter((one) => standing(one));
    const cards = [...first, ...all.filter((one) => !first.includes(one))].map(deploymentCard);
    show(root, h("h1", {}, count(all.filter((one) => one.tally).length, "deployment")), none, ...cards);
  }
  return { root, refresh };
}
