// Tooltips and selection for a heatmap whose cells are not separate elements. See report/dense_grid.py.

import { decompressArray } from "microtome/report/static/arrays.js";
import { createSvg } from "microtome/report/static/dom.js";
import { selectKey, subscribeToSelection } from "microtome/report/static/selection.js";
import { theme } from "microtome/report/static/theme.js";
import { attachTooltip } from "microtome/report/static/tooltip.js";
import { locateCell } from "microtome/report/static/value_cursor.js";

/**
 * Make each cell under `mark` readable and selectable.
 * @param {SVGElement} mark The transparent mark that covers the grid.
 * @param {object} cells
 * @param {[number, number]} cells.shape The number of rows and of columns.
 * @param {string} cells.values A compressed float32 array, [1 or 3, row, column]: the values, then any bounds.
 * @param {string} cells.keys A compressed JSON array of selection keys in row-major order. It may be empty.
 * @param {[string, string[] | null][]} cells.axes The title and the labels of the rows, and of the columns.
 * @param {string} cells.unit
 * @param {string} cells.missingLabel
 * @param {AbortSignal} signal Ends the subscription to the page's selection.
 */
export async function activateDenseGrid(mark, cells, signal) {
  const [rowCount, columnCount] = cells.shape;
  const values = await decompressArray(cells.values, Float32Array);
  const keys = JSON.parse(new TextDecoder().decode(await decompressArray(cells.keys)));
  const width = mark.__data__.width / columnCount;
  const height = mark.__data__.height / rowCount;
  const outline = createSvg("rect", { width, height, fill: "none", stroke: theme.ink, "stroke-width": 2 });

  Object.assign(mark.dataset, { rows: rowCount, columns: columnCount });
  attachTooltip(mark, (event) => describeCell(cells, values, locateCell(event)));
  if (!keys.length) return;
  mark.style.cursor = "pointer";
  mark.addEventListener("click", (event) => {
    const [row, column] = locateCell(event);
    const index = row * columnCount + column;
    if (Number.isFinite(values[index])) selectKey(keys[index]);
  });
  outline.style.pointerEvents = "none";
  subscribeToSelection((key) => {
    const index = keys.indexOf(key);
    if (index < 0) return outline.remove();
    outline.dataset.key = key;
    outline.setAttribute("x", (index % columnCount) * width);
    outline.setAttribute("y", Math.floor(index / columnCount) * height);
    mark.after(outline);
  }, signal);
}

function describeCell({ shape: [rowCount, columnCount], axes, unit, missingLabel }, values, cell) {
  const cellCount = rowCount * columnCount;
  const index = cell[0] * columnCount + cell[1];
  const lines = axes.map(([title, labels], axis) => `${title}: ${labels?.[cell[axis]] ?? cell[axis]}`);
  if (!Number.isFinite(values[index])) return [...lines, missingLabel].join("\n");
  lines.push(`${unit}: ${Number(values[index].toPrecision(4))}`);
  if (values.length > cellCount) {
    const [low, high] = [1, 2].map((plane) => Number(values[plane * cellCount + index].toPrecision(3)));
    lines.push(`95% interval: ${Number.isNaN(low) ? "none" : `${low} to ${high}`}`);
  }
  return lines.join("\n");
}
