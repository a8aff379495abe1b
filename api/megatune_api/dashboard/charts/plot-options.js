// What uPlot is told. A canvas cannot follow CSS, so the theme's colours are read here.

import * as format from "../format.js";
import { seriesColour } from "../parts/colours.js";

const FONT = "11px Inter, system-ui, sans-serif";
const MOST_DOTS = 60;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) =>
  [1, 2, 5].map((digit) => digit * 10 ** power),
);

const colourOf = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** Every line is two series: its measurements, faint, and then its trend. */
export function plotOptions({ lines, scale, formatValue, stepRange, onHover, onZoom }) {
  const axis = { stroke: colourOf("--muted"), font: FONT, ticks: { show: false } };
  return {
    padding: [10, 24, 0, 0],
    pxAlign: false,
    legend: { show: false },
    scales: {
      x: { time: false, range: stepRange },
      y: scale.options,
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
        grid: { stroke: colourOf("--grid"), width: 1 },
        values: labels(formatValue),
        ...(scale.splits && { splits: scale.splits, filter: (_, splits) => splits }),
      },
    ],
    series: [{}, ...lines.flatMap(seriesPair)],
    cursor: {
      y: false,
      points: { show: false },
      drag: { x: true, setScale: false, dist: 4 },
      bind: { dblclick: () => () => onZoom() },
    },
    hooks: {
      setCursor: [(plot) => onHover(plot.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : null)],
      setSelect: [(plot) => zoomToSelection(plot, onZoom)],
    },
  };
}

const labels = (formatValue) => (_, splits) => splits.map(formatValue);

function seriesPair({ colour, sparse }) {
  const stroke = colourOf(seriesColour(colour));
  const hasDots = (plot, index) => {
    const count = plot.data[index].filter((value) => value != null).length;
    return count === 1 || (sparse && count <= MOST_DOTS);
  };
  return [
    { stroke: `${stroke}40`, width: 1, points: { show: hasDots, size: 6, fill: stroke, stroke } },
    { stroke, width: 2, points: { show: false } },
  ];
}

function zoomToSelection(plot, onZoom) {
  const { left, width } = plot.select;
  if (!width) return;
  plot.setSelect({ width: 0, height: 0 }, false);
  onZoom(Math.max(Math.floor(plot.posToVal(left, "x")), 0), Math.ceil(plot.posToVal(left + width, "x")));
}
