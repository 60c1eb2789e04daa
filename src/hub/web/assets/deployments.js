// Deployments, and their rollouts wave by wave.

import { badge, count, deviceLink, h, listAddress, show, span, svg } from "./dom.js";
import { rank } from "./health.js";
import { ask, fleet } from "./hub.js";

/**
 * @typedef {object} Tally
 * @property {{ phase: string, state: string, count: number }[]} counts
 * @property {{ id: string, state: string, reason: ?string }[]} troubled
 * @property {?string} download The bytes that its devices have and lack, in words.
 * @property {number} unnamed How many more are in trouble.
 */

/**
 * @typedef {object} Deployment
 * @property {string} name
 * @property {?string} selector None if only devices have it.
 * @property {?string} version
 * @property {import("./health.js").Problem[]} problems The worst first.
 * @property {string[]} images
 * @property {{ name: string, instances: number }[]} services
 * @property {?Tally} tally
 * @property {?{ wave: string, begun: boolean, tally: Tally }[]} waves
 * @property {?{ reason: string, version: string, at?: number }} halt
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
function bar({ counts, download }, empty) {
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
  return h("div", {}, picture, h("p", { class: "muted" }, words || empty, download && ` (${download})`));
}

/**
 * @param {Deployment} deployment
 * @returns {HTMLElement}
 */
function standing({ problems }) {
  const badges = problems.map(({ health, code }) => badge(health, code.replace(/^workload-/, "").replace("-", " ")));
  return h("span", { class: "chips" }, ...badges);
}

/**
 * @param {Deployment} deployment
 * @returns {string | false}
 */
function story({ name, version, problems, tally, halt }) {
  if (problems.some((one) => one.code === "rollout-undriven")) {
    return `Nobody takes ${version} to its next wave. Run fleetctl rollout resume ${tally ? name : "--agent"}`;
  }
  if (!halt) return false;
  const when = halt.at ? ` ${span(fleet.now - halt.at)} ago` : "";
  const now = version === halt.version ? "" : ` Devices were sent back to ${version}.`;
  return `Version ${halt.version} was halted${when}: ${halt.reason}.${now}`;
}

/**
 * @param {Deployment} deployment
 * @returns {HTMLElement}
 */
function deploymentCard(deployment) {
  const { name, selector, version, images, services, tally } = deployment;
  const waves = deployment.waves?.map((one, index) =>
    h(
      "li",
      {},
      h("h3", {}, `Wave ${index + 1}`, h("small", {}, one.wave)),
      bar(one.tally, one.begun ? "no further device" : "not begun"),
    ),
  );
  const tallies = deployment.waves?.map((one) => one.tally) ?? (tally ? [tally] : []);
  const named = tallies.flatMap((one) => one.troubled);
  const troubled = named.map((one) =>
    h("li", {}, deviceLink(one.id), ` ${one.state}`, one.reason && h("span", { class: "muted" }, `: ${one.reason}`)),
  );
  const unnamed = tallies.reduce((sum, one) => sum + one.unnamed, 0);
  const others = h("a", { href: listAddress({ q: name }) }, `and ${count(unnamed, "more device")}`);
  const told = story(deployment);
  const facts = [
    version ?? "not in the plan",
    ...images,
    ...services.map((one) => `service ${one.name}: ${count(one.instances, "instance")}`),
  ];
  const where = selector === "*" ? "every device" : (selector ?? "its devices");
  const devices = h("a", { href: listAddress({ q: selector ?? name }) }, where);
  const events = tally && h("a", { href: listAddress({ deployment: name }, "events") }, "events");
  return h(
    "section",
    { class: "card deployment" },
    h("div", { class: "title" }, h("h2", {}, name), standing(deployment)),
    h("p", { class: "muted" }, devices, ` · ${facts.join(" · ")}`, events && " · ", events),
    told && h("p", { class: "message" }, told),
    waves ? h("ol", { class: "waves" }, ...waves) : tally && bar(tally, "on no device"),
    named.length > 0 && h("ul", { class: "troubled" }, ...troubled, unnamed > 0 && h("li", {}, others)),
  );
}

/**
 * @param {Deployment[]} all
 * @returns {HTMLElement[]}
 */
function worstFirst(all) {
  /** @type {(one: Deployment) => number} */
  const own = (one) => rank(one.problems[0] ?? { health: "fine" });
  return all.toSorted((a, b) => own(a) - own(b)).map(deploymentCard);
}

/**
 * Those that are rolling out, or were halted.
 * @returns {Promise<HTMLElement[]>}
 */
export async function rolloutCards() {
  return worstFirst(await ask("rollouts"));
}

/** @returns {import("./hub.js").View} */
export function deploymentsView() {
  const root = h("div");
  async function refresh() {
    /** @type {Deployment[]} */
    const all = await ask("deployments");
    const none = all.length === 0 && h("p", { class: "muted" }, "“fleetctl apply -f FILE” makes one.");
    show(root, h("h1", {}, count(all.filter((one) => one.tally).length, "deployment")), none, ...worstFirst(all));
  }
  return { root, refresh };
}
