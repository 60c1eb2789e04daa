// Talks to the hub, and keeps the devices up to date by asking only for what has changed.

/**
 * @typedef {object} Line
 * @property {string} id
 * @property {string} health
 * @property {import("./health.js").Noted[]} problems The worst first.
 * @property {Record<string, string>} labels
 * @property {boolean} is_online Otherwise its figures are old.
 * @property {?number} seen
 * @property {?number} cpu
 * @property {?number} memory
 * @property {?number} temperature
 * @property {?string} agent
 */

/**
 * @typedef {object} View
 * @property {HTMLElement} root
 * @property {(query: URLSearchParams) => Promise<void>} refresh Called at each poll, and when the query changes.
 */

const TOKEN = "fleet-token";
const PATIENCE_MS = 8000;

/** The hub answered, with something other than what was asked for. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} reason
   */
  constructor(status, reason) {
    super(reason.trim());
    this.status = status;
  }
}

/** @param {string} token */
export function setToken(token) {
  sessionStorage.setItem(TOKEN, token.trim());
}

/**
 * @template T
 * @param {string} path
 * @returns {Promise<T>}
 */
export async function ask(path) {
  // A header can't hold every character, and no token has the others.
  const token = sessionStorage.getItem(TOKEN)?.replace(/[^!-~]/g, "?");
  const headers = new Headers(token ? { "X-Nomad-Token": token } : {});
  const response = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}

export const fleet = {
  name: "",
  /** @type {Map<string, Line>} */
  devices: new Map(),
  /** By the clock of NATS, as every time here is. */
  now: 0,
  isCutOff: false,
  /** Why none of this can be relied on. @type {?string} */
  doubt: null,
  /** The health and the code of each that is not well. @type {[string, string][]} */
  rollouts: [],
  /** @type {string[]} */
  warnings: [],
  /** Rises when a device comes, goes or changes its labels. */
  roster: 0,
  epoch: -1,
  version: 0,
};

/** @returns {Promise<void>} */
export async function update() {
  /**
   * @type {{ fleet: string, epoch: number, version: number, now: number, is_cut_off: boolean, doubt: ?string,
   *   rollouts: [string, string][], warnings: string[], devices: Line[] }}
   */
  const changes = await ask(`devices?epoch=${fleet.epoch}&version=${fleet.version}`);
  if (changes.epoch !== fleet.epoch) {
    fleet.devices.clear();
    fleet.roster++;
  }
  for (const line of changes.devices) {
    const known = fleet.devices.get(line.id);
    if (!known || JSON.stringify(known.labels) !== JSON.stringify(line.labels)) fleet.roster++;
    fleet.devices.set(line.id, line);
  }
  const { epoch, version, now, doubt, rollouts, warnings, is_cut_off: isCutOff } = changes;
  Object.assign(fleet, { name: changes.fleet, epoch, version, now, doubt, rollouts, warnings, isCutOff });
}

/** Without the hub, no device is known to be well. */
export function loseTouch() {
  for (const line of fleet.devices.values()) {
    const health = ["failing", "offline", "warning"].includes(line.health) ? line.health : "unknown";
    const unknown = { health, code: "unknown", deployment: null, since: fleet.now, is_exact: true };
    const problems = health === "unknown" ? [unknown] : line.problems;
    fleet.devices.set(line.id, { ...line, health, problems, is_online: false });
  }
  Object.assign(fleet, { epoch: -1, doubt: "the hub does not answer" });
}
