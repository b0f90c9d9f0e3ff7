// Vega-Lite charts in the page's theme. The specifications are built in report/charts.py.

import { activateDenseGrid } from "microtome/report/static/dense_grid.js";
import { createHtml } from "microtome/report/static/dom.js";
import { createFigure, fitDrawing } from "microtome/report/static/figure.js";
import { makeReferencesRelative } from "microtome/report/static/figure_export.js";
import { getRenderSignal } from "microtome/report/static/lifetime.js";
import { selectKey, subscribeToSelection } from "microtome/report/static/selection.js";
import { theme } from "microtome/report/static/theme.js";
import { attachTooltip } from "microtome/report/static/tooltip.js";

// These marks connect or annotate other marks, whose tooltips they repeat.
const SECONDARY_MARK_TYPES = ["line", "area", "rule"];
const MIN_PLOT_WIDTH = 190;

// The third-party bundle is a classic script, which report/page.py inlines in every page that imports this module.
const { vegaEmbed } = globalThis;
// By theme name. report/theme.py builds them, for exported figures too.
const chartConfigs = JSON.parse(document.querySelector("#chart-configs").textContent);

/**
 * Render a chart.
 * @param {object} data
 * @param {object} data.spec Vega-Lite, which can use the parameters `selectedKey`, `ink`, `muted`, `accent` and `warm`.
 * @param {boolean} [data.isResizable] Whether its plot area narrows on a narrow page, so that its text keeps its size.
 */
export default function renderChart({ spec, isResizable }) {
  const container = createHtml("div", { class: "fits" });
  const signal = getRenderSignal();
  let embedding = null;
  let drawingController = null;
  let outlinedKey = null;

  function redrawChart() {
    drawingController?.abort();
    drawingController = new AbortController();
    const drawingSignal = AbortSignal.any([signal, drawingController.signal]);
    embedding = embedChart(container, { spec, isResizable, selectedKey: outlinedKey, drawingSignal }, embedding);
  }

  function describeChart() {
    const hasOutline = container.querySelector(`[data-key="${CSS.escape(outlinedKey)}"]`) !== null;
    const notes = hasOutline ? ["The outline marks the selection."] : [];
    return { title: spec.title?.text ?? spec.title, isTitleDrawn: true, notes };
  }

  subscribeToSelection(async (key) => {
    outlinedKey = key;
    if (!embedding) return;
    const { view } = await embedding;
    if (!signal.aborted) await view.signal("selectedKey", key).runAsync();
  });
  redrawChart();
  // A pending view has listeners on the window too, so it is finalized when it is complete.
  signal.addEventListener("abort", async () => (await embedding).finalize());
  return createFigure(container, redrawChart, describeChart);
}

async function embedChart(container, { spec, isResizable, selectedKey, drawingSignal }, previousEmbedding) {
  (await previousEmbedding)?.finalize();
  const params = [...(spec.params ?? []), { name: "selectedKey", value: selectedKey }];
  // Vega's own tooltips need a mouse, so its handler does nothing.
  const options = { config: chartConfigs[theme.name], renderer: "svg", actions: false, tooltip: () => {} };
  const embedding = await vegaEmbed(container, { ...spec, params }, options);

  const drawing = container.querySelector("svg");
  const excessWidth = drawing.getAttribute("width") - (container.closest("section")?.clientWidth || Infinity);
  if (isResizable && excessWidth > 0) {
    await embedding.view.width(Math.max(MIN_PLOT_WIDTH, spec.width - excessWidth)).runAsync();
  }
  makeReferencesRelative(drawing);
  fitDrawing(drawing);
  for (const mark of drawing.querySelectorAll(".role-mark > *")) {
    const cells = mark.__data__?.datum?.cells;
    if (cells) await activateDenseGrid(mark, cells, drawingSignal);
    else activateMark(mark);
  }
  return embedding;
}

function activateMark(mark) {
  // Vega's SVG renderer stores each element's scene graph item in this property.
  const { tooltip, datum, mark: definition } = mark.__data__ ?? {};
  if (!tooltip) return;
  if (SECONDARY_MARK_TYPES.includes(definition.marktype)) {
    mark.style.pointerEvents = "none";
    return;
  }
  attachTooltip(mark, () => formatTooltip(tooltip));
  if (!datum.key) return;
  mark.dataset.key = datum.key;
  mark.addEventListener("click", () => selectKey(datum.key));
}

function formatTooltip(tooltip) {
  if (typeof tooltip !== "object") return String(tooltip);
  const lines = Object.entries(tooltip).map(([label, value]) => `${label}: ${value}`);
  return lines.join("\n");
}
