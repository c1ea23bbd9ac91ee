// A line chart over time, drawn by uPlot.

import { clock, count } from "./format.js";
import { card, el } from "./parts.js";

const COLOURS = ["#1098ad", "#e8890c", "#7c5ce0", "#2f9e44", "#e0457b", "#3b7de9", "#b08900", "#d9480f", "#868e96"];
const HEIGHT = 200;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const colour = (index) => COLOURS[index] ?? `hsl(${(index * 137) % 360} 55% 52%)`;

/** Gives its `node`, and `show(history)` to draw one field of each series. `signal` ends it. */
export function chart(title, note, field, signal) {
  const area = el("div.plot", { role: "img", "aria-label": `${title}, ${note}. The table below has the latest values.` });
  const legend = el("div.legend");
  let plot, names = [];

  function describe() {
    const at = plot.cursor.idx ?? plot.data[0].length - 1;
    const entry = (name, index) =>
      plot.data[index + 1].some(Boolean) &&
      el("span", el("i", { style: { background: colour(index) } }), name, el("b", count(plot.data[index + 1][at])));
    const entries = names.map(entry).filter(Boolean);
    const sampled = plot.data.slice(1).some((values) => values.some((value) => value !== null));
    legend.replaceChildren(...(entries.length ? entries : [sampled ? "Zero throughout" : "No samples yet"]));
  }

  function create(data) {
    // A canvas cannot use the style sheet's colours, so they are read from elements that do.
    const text = () => getComputedStyle(legend).color;
    const grid = { stroke: () => getComputedStyle(area.parentNode).borderTopColor, width: 1 };
    const axis = { stroke: text, grid, ticks: { show: false }, font: "11px Inter, system-ui, sans-serif" };
    const options = {
      width: area.clientWidth,
      height: HEIGHT,
      padding: [10, 26, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false } },
      scales: {
        x: { range: (_, first, last) => [Math.min(first, last - 60), last] },
        y: { range: (_, __, most) => [0, Math.max(most * 1.1, 4)] },
      },
      axes: [
        { ...axis, size: 28, space: 90, grid: { show: false }, values: (_, ticks) => ticks.map((tick) => clock(tick * 1000)) },
        { ...axis, size: 46, values: (_, ticks) => ticks.map(compact.format) },
      ],
      series: [{}, ...names.map((_, index) => ({ stroke: colour(index), width: 2, points: { show: false } }))],
      hooks: { setCursor: [() => plot && describe()] },
    };
    return new uPlot(options, data, area);
  }

  function show({ times, series }) {
    const data = [times, ...series.map((each) => each[field])];
    const fresh = series.map((each) => each.name);
    if (plot && String(fresh) === String(names)) plot.setData(data);
    else {
      plot?.destroy();
      names = fresh;
      plot = create(data);
    }
    describe();
  }

  const resizes = new ResizeObserver(() => plot?.setSize({ width: area.clientWidth, height: HEIGHT }));
  resizes.observe(area);
  signal.addEventListener("abort", () => {
    resizes.disconnect();
    plot?.destroy();
  });
  return { node: card(title, note, area, legend), show };
}
