// One figure of a device over its recent past.

import { h, span, svg } from "./dom.js";

const [WIDTH, HEIGHT] = [300, 70];

/**
 * @param {string} title
 * @param {string} unit
 * @param {[number, ?number][]} samples Unix seconds, and the value then.
 * @param {number} gap The line is broken where samples are more seconds apart.
 * @param {boolean} isCurrent
 * @returns {HTMLElement}
 */
export function plot(title, unit, samples, gap, isCurrent) {
  const known = samples.flatMap(([time, value]) => (value === null ? [] : [{ time, value }]));
  const [first, last] = [known[0], known.at(-1)];
  if (!last)
    return h("figure", { class: "card plot" }, h("figcaption", {}, title), h("p", { class: "muted" }, "Not reported."));

  const values = known.map((one) => one.value);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const [bottom, top] = [Math.min(0, least), Math.max(100, most)];
  /** @type {{ x: number, y: number }[][]} */
  const runs = [];
  known.forEach(({ time, value }, index) => {
    if (index === 0 || time - known[index - 1].time > gap) runs.push([]);
    const x = last.time === first.time ? WIDTH : ((time - first.time) / (last.time - first.time)) * WIDTH;
    runs.at(-1)?.push({ x, y: HEIGHT - ((value - bottom) / (top - bottom)) * HEIGHT });
  });
  const lines = runs.map((run) => `M${run.map(({ x, y }) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}h0`);
  const areas = runs.map((run, index) => `${lines[index]}V${HEIGHT}H${run[0].x.toFixed(1)}Z`);
  const range = `${least} to ${most}${unit} in ${span((last.time - first.time) * 1000)}`;
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${range}` },
    svg("path", { class: "rule", d: `M0 0H${WIDTH}M0 ${HEIGHT / 2}H${WIDTH}M0 ${HEIGHT}H${WIDTH}` }),
    svg("path", { class: "area", d: areas.join("") }),
    svg("path", { class: "line", d: lines.join("") }),
  );
  const caption = h("figcaption", {}, title, h("b", {}, `${isCurrent ? "" : "was "}${last.value}${unit}`));
  return h("figure", { class: "card plot" }, caption, picture, h("p", { class: "muted" }, range));
}
