// Square matrices with too many cells for one element each: the cells are one image, and the labels stay text.

import { createRange } from "microtome/report/static/arrays.js";
import { drawColorBar } from "microtome/report/static/color_bar.js";
import { computeChannels } from "microtome/report/static/colors.js";
import { createHtml, createSvg } from "microtome/report/static/dom.js";
import { createDrawing } from "microtome/report/static/figure.js";
import { truncateText } from "microtome/report/static/formatting.js";
import { theme } from "microtome/report/static/theme.js";
import { locateCell } from "microtome/report/static/value_cursor.js";

const LABEL_MARGIN = 104;
const MAX_LABEL_LENGTH = 13;
const STEPS_PER_SIGN = 255;
const BYTES_PER_PIXEL = 4;
const ALPHA_OFFSET = 3;

// For each theme name, the RGB channels of every step from -1 to 1.
const palettes = {};

/**
 * Create a canvas with one pixel for each cell.
 * @param {number} size The number of rows, and of columns.
 * @param {(row: number, column: number) => number | null} getValue From -1 to 1, or null for a transparent cell.
 */
export function createMatrixCanvas(size, getValue) {
  const palette = getPalette();
  const image = new ImageData(size, size);
  for (let row = 0; row < size; row++) {
    for (let column = 0; column < size; column++) {
      const value = getValue(row, column);
      if (value === null) continue;
      const byteOffset = BYTES_PER_PIXEL * (row * size + column);
      image.data.set(palette[Math.round(STEPS_PER_SIGN * (value + 1))], byteOffset);
      image.data[byteOffset + ALPHA_OFFSET] = 255;
    }
  }
  const canvas = createHtml("canvas", { width: size, height: size });
  // This option selects a software canvas, which is much cheaper to create than an accelerated one.
  canvas.getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
  return canvas;
}

/**
 * Draw a matrix with its labels and a color bar.
 * @param {object} options
 * @param {number} options.size The number of rows, and of columns.
 * @param {string} options.imageUrl The data URL of a canvas from `createMatrixCanvas`.
 * @param {string} options.rowTitle
 * @param {string} options.columnTitle
 * @param {(row: number, column: number) => string} options.describeCell Returns a cell's tooltip.
 * @param {{index: number, text: string}[]} [options.labels] The labels of both axes.
 * @param {(row: number, column: number) => void} [options.onCellClick]
 * @param {(toPixels: (index: number) => number) => *} [options.drawOverlay] Returns SVG elements to draw on top.
 * @param {number} [options.sideLength] The image's width and height in pixels.
 * @param {number} [options.minValue] The lower end of the color bar: -1 or 0.
 */
export function drawMatrix({
  size,
  imageUrl,
  rowTitle,
  columnTitle,
  describeCell,
  labels = [],
  onCellClick,
  drawOverlay,
  sideLength = 380,
  minValue = -1,
}) {
  const toPixels = (index) => LABEL_MARGIN + (index * sideLength) / size;
  const center = toPixels(size / 2);
  const imageEnd = LABEL_MARGIN + sideLength;
  const titles = [
    drawAxisText(rowTitle, { x: 8, y: center, angle: -90, anchor: "middle", fontSize: 12 }),
    drawAxisText(columnTitle, { x: center, y: 8, angle: 0, anchor: "middle", fontSize: 12 }),
  ];
  const tickLabels = labels.map(({ index, text }) => drawTickLabels(text, toPixels(index + 0.5)));
  const image = createSvg("image", {
    href: imageUrl,
    x: LABEL_MARGIN,
    y: LABEL_MARGIN,
    width: sideLength,
    height: sideLength,
    "data-rows": size,
    "data-columns": size,
    style: "image-rendering: pixelated",
    tooltip: (event) => describeCell(...locateCell(event)),
    onclick: (event) => onCellClick?.(...locateCell(event)),
  });
  const overlay = createSvg("g", { "pointer-events": "none", fill: "none" }, drawOverlay?.(toPixels));
  const colorBar = drawColorBar(
    { isSigned: minValue < 0 },
    { left: imageEnd + 10, top: LABEL_MARGIN, isVertical: true },
  );
  return createDrawing(imageEnd + 46, imageEnd + 6, colorBar, titles, tickLabels, image, overlay);
}

function getPalette() {
  palettes[theme.name] ??= createRange(2 * STEPS_PER_SIGN + 1).map((step) =>
    computeChannels(step / STEPS_PER_SIGN - 1),
  );
  return palettes[theme.name];
}

function drawTickLabels(text, offset) {
  const label = truncateText(text, MAX_LABEL_LENGTH);
  return [
    drawAxisText(label, { x: LABEL_MARGIN - 5, y: offset, angle: 0, anchor: "end" }),
    drawAxisText(label, { x: offset, y: LABEL_MARGIN - 5, angle: -90, anchor: "start" }),
  ];
}

function drawAxisText(text, { x, y, angle, anchor, fontSize = 10 }) {
  const transform = `translate(${x} ${y}) rotate(${angle})`;
  const attributes = { transform, "text-anchor": anchor, dy: "0.35em", fill: theme.muted, "font-size": fontSize };
  return createSvg("text", attributes, text);
}
