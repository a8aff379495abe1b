// What uPlot is told. A canvas cannot follow CSS, so the theme's colours are read here.

import * as format from "../format.js";

const FONT = "11px Inter, system-ui, sans-serif";
const MOST_DOTS = 60;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
);

const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Every line is two series: its raw values, faint, and then its smoothed ones. */
export function plotOptions({ lines, log, fromZero, formatValue, stepRange, onHover, onZoom }) {
  const axis = { stroke: colourOf("muted"), font: FONT, ticks: { show: false } };
  return {
    padding: [10, 24, 0, 0],
    pxAlign: false,
    legend: { show: false },
    scales: {
      x: { time: false, range: stepRange },
      y: log
        ? { distr: 3, range: logRange }
        : { range: (_, low, high) => linearRange(fromZero ? 0 : low, high) },
    },
    axes: [
      {
        ...axis,
        size: 26,
        space: (_plot, _axis, _first, last) => 36 + 8 * format.whole(last).length,
        incrs: WHOLE_STEPS,
        grid: { show: false },
        values: labels(format.whole),
      },
      {
        ...axis,
        size: (_, texts) => 14 + 6.6 * Math.max(...(texts ?? [""]).map((text) => text.length)),
        space: 28,
        grid: { stroke: colourOf("grid"), width: 1 },
        values: labels(formatValue),
        ...(log && { splits: logSplits, filter: (_, splits) => splits }),
      },
    ],
    series: [{}, ...lines.flatMap(seriesPair)],
    cursor: {
      y: false,
      points: { show: false },
      drag: { x: true, setScale: false, dist: 4 },
      bind: { dblclick: () => () => onZoom(null) },
    },
    hooks: {
      setCursor: [(plot) => onHover(plot.cursor.idx == null ? null : plot.data[0][plot.cursor.idx])],
      setSelect: [(plot) => zoomToSelection(plot, onZoom)],
    },
  };
}

const labels = (formatValue) => (_, splits) => splits.map(formatValue);

function seriesPair(line) {
  const colour = colourOf(`series-${line.colour}`);
  const hasDots = (plot, index) => {
    const count = plot.data[index].filter((value) => value != null).length;
    return count === 1 || (line.name === "Validation" && count <= MOST_DOTS);
  };
  return [
    { stroke: `${colour}40`, width: 1, points: { show: false } },
    { stroke: colour, width: 2, points: { show: hasDots, size: 6, fill: colour } },
  ];
}

function linearRange(low, high) {
  if (high == null) return [0, 1];
  const margin = (high - low || Math.abs(high) || 1) * 0.06;
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}

const logRange = (_, low, high) => (low == null ? [1, 10] : [low / 1.05, high * 1.05]);

// uPlot's own ticks fall on single digits, and a loss that moves from 1.4 to 1.1 would get none.
function logSplits(_, __, low, high) {
  const digits = high / low > 3 ? 2 : 3;
  return [0.1, 0.3, 0.5, 0.7, 0.9].map((share) => Number((low * (high / low) ** share).toPrecision(digits)));
}

function zoomToSelection(plot, onZoom) {
  const { left, width } = plot.select;
  if (!width) return;
  plot.setSelect({ width: 0, height: 0 }, false);
  onZoom([Math.max(Math.floor(plot.posToVal(left, "x")), 0), Math.ceil(plot.posToVal(left + width, "x"))]);
}
