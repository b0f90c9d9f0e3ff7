// A grid of downsampled attention patterns, with a row for each layer. Each is a button that selects its head.

import { subscribeToHeads } from "microtome/heads/attention/static/head_selection.js";
import { clampValue, createRange, decompressArray, getRow } from "microtome/report/static/arrays.js";
import { createHtml } from "microtome/report/static/dom.js";
import { getRenderSignal } from "microtome/report/static/lifetime.js";
import { createMatrixCanvas } from "microtome/report/static/matrix.js";
import { selectKey } from "microtome/report/static/selection.js";
import { redrawOnThemeChange } from "microtome/report/static/theme.js";
import { enableValueCursor } from "microtome/report/static/value_cursor.js";

const GRID_WIDTH = 450;
const MIN_SIDE_LENGTH = 22;
const MAX_SIDE_LENGTH = 52;
const MAX_UNSCROLLED_HEAD_COUNT = 600;

/**
 * Render the grid.
 * @param {string[]} headNames Every head of each layer, in order.
 * @param {number} maxHeadCount The number of heads in the layer that has the most.
 * @param {{size: number, shades: string}} thumbnails `shades` is a compressed uint8 array: [head, size, size].
 */
export function renderThumbnails(headNames, maxHeadCount, { size, shades: compressedPatterns }) {
  const buttons = headNames.map((name) => {
    const label = `Head ${name}`;
    return createHtml("button", { "aria-label": label, tabindex: -1, tooltip: label, onclick: () => selectKey(name) });
  });

  const isScrollable = headNames.length > MAX_UNSCROLLED_HEAD_COUNT;
  const patternsPromise = decompressArray(compressedPatterns);
  const indexByButton = new Map(buttons.map((button, index) => [button, index]));

  async function drawThumbnail(button) {
    const pattern = getRow(await patternsPromise, indexByButton.get(button), size * size);
    const getWeight = (query, key) => (key > query ? null : pattern[query * size + key] / 255);
    button.replaceChildren(createMatrixCanvas(size, getWeight));
  }

  // A scrollable grid draws a thumbnail when it first becomes visible.
  function drawVisibleThumbnails(entries) {
    for (const { target } of entries.filter(({ isIntersecting }) => isIntersecting)) {
      observer.unobserve(target);
      drawThumbnail(target);
    }
  }

  function drawThumbnails() {
    for (const button of buttons) {
      if (isScrollable) observer.observe(button);
      else drawThumbnail(button);
    }
  }

  function markSelectedHead(selectedName) {
    for (const [index, button] of buttons.entries()) {
      button.setAttribute("aria-pressed", headNames[index] === selectedName);
    }
    if (isScrollable) requestAnimationFrame(() => centerIfHidden(buttons[headNames.indexOf(selectedName)], grid));
  }

  const sideLength = clampValue(Math.floor(GRID_WIDTH / maxHeadCount), MIN_SIDE_LENGTH, MAX_SIDE_LENGTH);
  const style = `grid-template-columns: auto repeat(${maxHeadCount}, minmax(${MIN_SIDE_LENGTH}px, ${sideLength}px))`;
  const columnHeadings = createRange(maxHeadCount).map((index) => createHtml("span", { class: "head" }, `H${index}`));
  const gridClass = isScrollable ? "thumbnails scrollable" : "thumbnails";
  const grid = createHtml("div", { class: gridClass, style }, createHtml("span"), columnHeadings);
  for (const [index, button] of buttons.entries()) {
    const [layer, head] = headNames[index].split(".");
    // The label's explicit column starts a new row, also after a layer with fewer heads.
    if (head === "0") grid.append(createHtml("span", { class: "layer" }, `L${layer}`));
    grid.append(button);
  }
  const observer = new IntersectionObserver(drawVisibleThumbnails, { root: grid });
  drawThumbnails();
  subscribeToHeads(headNames, markSelectedHead);
  redrawOnThemeChange(grid, drawThumbnails);
  getRenderSignal().addEventListener("abort", () => observer.disconnect());
  return enableValueCursor(grid);
}

/** Scroll `grid`, and not the page, so that `button` is visible. */
function centerIfHidden(button, grid) {
  const { left, top, right, bottom } = button.getBoundingClientRect();
  const bounds = grid.getBoundingClientRect();
  if (left < bounds.left || right > bounds.right) grid.scrollLeft += left - bounds.left - bounds.width / 2;
  if (top < bounds.top || bottom > bounds.bottom) grid.scrollTop += top - bounds.top - bounds.height / 2;
}
