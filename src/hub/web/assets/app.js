// Picks the view that the address names, keeps it fresh, and says when that fails.

import { deploymentsView } from "./deployments.js";
import { deviceView } from "./device.js";
import { focusOn, h, keyOf, span } from "./dom.js";
import { eventsView } from "./events.js";
import { fleet, loseTouch, Refusal, setToken, update } from "./hub.js";
import { overview } from "./overview.js";

const POLL_MS = 1500;

const [main, banner, link, brand] = ["main", "#banner", "#link", "#fleet"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);

/** It keeps its length while another view is shown. */
const devices = overview();
/** Where the reader was in each entry of the history. @type {Map<number, { y: number, focus: ?string }>} */
const places = new Map();

/** @type {{ path: string, entry: number, view: import("./hub.js").View } | null} */
let current = null;
let heardAt = 0;
let [timer, isBusy, isDue] = [0, false, false];

/** @returns {[string, URLSearchParams]} */
function address() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  return [path, new URLSearchParams(query.join("?"))];
}

/**
 * @param {string} path
 * @returns {import("./hub.js").View}
 */
function viewOf(path) {
  const [section, id] = path.split("/");
  if (section === "device" && id) return deviceView(id);
  if (section === "deployments") return deploymentsView();
  return section === "events" ? eventsView() : devices;
}

/**
 * @param {string} state
 * @param {string} words
 * @param {string} warning
 */
function tell(state, words, warning) {
  link.className = `link ${state}`;
  link.textContent = words;
  banner.hidden = !warning;
  if (banner.textContent !== warning) banner.textContent = warning;
  main.classList.toggle("stale", state !== "live" && current !== null);
}

function askForToken() {
  // Coming back from another tab asks the hub again, and must not wipe what has been typed.
  const shown = /** @type {?HTMLElement} */ (main.querySelector("form.login"));
  if (shown && !shown.dataset.sent) return;
  const input = h("input", { id: "token", type: "password", autocomplete: "current-password", required: true });
  const form = h(
    "form",
    { class: "card login" },
    h("h1", {}, "This hub needs its token"),
    // Password managers file the token under this name.
    h("input", { autocomplete: "username", value: "fleet hub", hidden: true }),
    h("label", { for: "token" }, "It is in the file given to --http-token-file, and is kept until this tab closes."),
    input,
    h("button", {}, "Open the fleet"),
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    form.dataset.sent = "yes";
    setToken(input.value);
    poll();
  });

  current = null;
  tell("lost", "Locked", shown ? "That is not the token." : "");
  main.replaceChildren(form);
  input.focus();
}

/** @returns {Promise<void>} */
async function refresh() {
  await update();
  const [path, query] = address();
  const view = current?.path === path ? current.view : viewOf(path);
  if (!history.state) history.replaceState(Math.random(), "");
  const entry = history.state;
  if (current && current.entry !== entry)
    places.set(current.entry, { y: scrollY, focus: keyOf(document.activeElement) });
  await view.refresh(query);
  const place = current?.entry === entry ? undefined : places.get(entry);
  if (current?.view !== view) {
    main.replaceChildren(view.root);
    if (current) focusOn(main, place?.focus ?? null);
    scrollTo(0, 0);
  }
  if (place) scrollTo(0, place.y);
  current = { path, entry, view };
  const section = ["deployments", "events"].includes(path) ? `#/${path}` : "#/";
  for (const item of document.querySelectorAll("nav a")) {
    item.ariaCurrent = item.getAttribute("href") === section ? "page" : null;
  }
  brand.textContent = fleet.name;
  document.title = `${main.querySelector("h1")?.textContent} · ${fleet.name}`;
  heardAt = Date.now();
  if (fleet.isCutOff) tell("lost", "No NATS", "The hub has lost NATS, so this is the fleet as it last saw it.");
  else if (fleet.doubt) tell("lost", "Behind", `This may be out of date, since ${fleet.doubt}.`);
  else tell("live", "Live", "");
}

/** @returns {Promise<void>} */
async function poll() {
  clearTimeout(timer);
  isDue = isBusy;
  if (isBusy) return;
  isBusy = true;
  try {
    if (!document.hidden || !current) await refresh();
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) {
      // A token that was given while this request was under way has not been tried yet.
      if (isDue) timer = setTimeout(poll);
      else askForToken();
      return;
    }
    loseTouch();
    if (current?.view === devices) devices.refresh(address()[1]).catch(() => {});
    const age = heardAt ? ` This is the fleet as it was at ${new Date(heardAt).toLocaleTimeString()}.` : "";
    const cause = error instanceof Refusal ? `The hub says: ${error.message}.` : "The hub does not answer.";
    tell("lost", heardAt ? `Lost ${span(Date.now() - heardAt)} ago` : "Connecting", `${cause}${age} Trying again.`);
  } finally {
    isBusy = false;
  }
  timer = setTimeout(poll, isDue ? 0 : POLL_MS);
}

document.querySelector("#stuck")?.remove();
history.scrollRestoration = "manual";
addEventListener("hashchange", poll);
document.addEventListener("visibilitychange", poll);
addEventListener("keydown", (event) => {
  const search = /** @type {HTMLElement | null} */ (main.querySelector("input[type=search]"));
  if (event.key === "/" && search && !(document.activeElement instanceof HTMLInputElement)) {
    event.preventDefault();
    search.focus();
  }
});
poll();
