// The patching effects as a table, which is redrawn after each layer while the job runs.

import { findMaxMagnitude } from "microtome/report/static/arrays.js";
import { applyBackgroundColor } from "microtome/report/static/colors.js";
import { createHint } from "microtome/report/static/controls.js";
import { createHtml } from "microtome/report/static/dom.js";
import { escapeToken, formatNumber } from "microtome/report/static/formatting.js";
import { formatKey, selectKey } from "microtome/report/static/selection.js";
import { enableValueCursor } from "microtome/report/static/value_cursor.js";

const CELL_FORMAT = new Intl.NumberFormat("en", {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
  signDisplay: "negative",
});

/** Render a partial event of the view "patch". `effects` is [layer][column], with null for a cell not yet computed. */
export function renderPatchGrid({ rows, columns, effects, by, column_name: columnName }) {
  const maxMagnitude = findMaxMagnitude(effects.flat()) || 1;

  function renderCell(effect, layer, column) {
    if (effect === null) return createHtml("td");
    const attributes = {
      "data-value": effect,
      tooltip: () => `Layer ${rows[layer]}, ${columnName} ${escapeToken(columns[column])}: ${formatNumber(effect)}`,
      onclick: () => selectKey(buildCellKey(by, layer, column)),
    };
    const cell = createHtml("td", attributes, CELL_FORMAT.format(effect));
    applyBackgroundColor(cell, effect / maxMagnitude);
    return cell;
  }

  const headings = ["", ...columns].map((label) => createHtml("th", { scope: "col" }, escapeToken(label)));
  const bodyRows = effects.map((layerEffects, layer) => {
    const cells = layerEffects.map((effect, column) => renderCell(effect, layer, column));
    return createHtml("tr", {}, createHtml("th", { scope: "row" }, rows[layer]), cells);
  });
  const tableAttributes = { class: "patch-grid", "data-testid": "patch-grid" };
  const table = createHtml("table", tableAttributes, createHtml("tr", {}, headings), bodyRows);
  const grid = enableValueCursor(createHtml("div", { class: "scroll", "aria-label": "Patching effects" }, table));
  return createHtml("div", {}, createHint(`The effect of each patch, by layer and ${columnName}.`), grid);
}

function buildCellKey(by, layer, column) {
  if (by === "head" || by === "expert") return formatKey({ kind: by, layer, index: column });
  if (by === "mlp" || by === "mixer") return formatKey({ kind: by, layer });
  return by === "mlp-position" ? `mlp.${layer}@${column}` : `token.${column}`;
}
