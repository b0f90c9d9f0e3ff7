// One head's attention pattern, as colored tokens and as a matrix. It shows the page's selected head and token.

import { renderThumbnails } from "microtome/heads/attention/static/attention_thumbnails.js";
import { subscribeToHeads } from "microtome/heads/attention/static/head_selection.js";
import { decodePattern } from "microtome/heads/attention/static/pattern_decoding.js";
import { clampValue, createRange } from "microtome/report/static/arrays.js";
import { applyBackgroundColor } from "microtome/report/static/colors.js";
import { createHint, createToolbar } from "microtome/report/static/controls.js";
import { createHtml, createSvg } from "microtome/report/static/dom.js";
import { createFigure } from "microtome/report/static/figure.js";
import { escapeToken, formatNumber, formatPercent } from "microtome/report/static/formatting.js";
import { createMatrixCanvas, drawMatrix } from "microtome/report/static/matrix.js";
import { revealElement } from "microtome/report/static/reveal.js";
import { selectDefaultKey, selectKey, selectTarget, subscribeToTarget } from "microtome/report/static/selection.js";
import { isolateRightToLeftRuns } from "microtome/report/static/text_direction.js";
import { theme } from "microtome/report/static/theme.js";
import { createTokenStrip } from "microtome/report/static/tokens.js";

const MAX_LABEL_COUNT = 34;
// Rounding moves the sum of a row by less than this.
const ROW_SUM_TOLERANCE = 0.01;

/**
 * Render the attention viewer.
 * @param {object} data
 * @param {string[]} data.tokens
 * @param {[string, object][]} data.heads Each head's name, and its pattern for `decodePattern`.
 * @param {string} data.head The head to show unless the page has a selected one.
 * @param {number} data.query The query position, unless the page has a selected token.
 * @param {object | null} data.thumbnails See `renderThumbnails`, which also takes `data.maxHeadCount`.
 */
export default function renderAttention(data) {
  const { tokens } = data;
  const compressedPatterns = new Map(data.heads);
  const headNames = [...compressedPatterns.keys()];
  const axisLabels = buildAxisLabels(tokens);
  let queryPosition = data.query;
  let requestedName = null;
  let pattern = null; // {name, getWeight, maxError}, once the first head is decompressed
  let imageUrl = null;

  const headOptions = headNames.map((name) => createHtml("option", {}, name));
  const headMenu = createHtml(
    "select",
    { "aria-label": "Head", onchange: () => selectKey(headMenu.value) },
    headOptions,
  );
  const statusLabel = createHtml("span", { class: "status" });
  const container = createHtml("div", { class: "fits" });
  const tokenButtons = tokens.map(createTokenButton);
  const viewer = createHtml(
    "div",
    { class: "viewer grow" },
    createToolbar(createHtml("label", {}, "Head", headMenu), statusLabel),
    createTokenStrip(tokens, tokenButtons),
    createHint("Select a token to make it the query. Blue runs from no attention to all of it."),
    createFigure(container, redrawPattern, describeFigure),
  );

  function createTokenButton(token, position) {
    const attributes = {
      class: "token",
      onclick: () => selectQuery(position),
      tooltip: () => describeCell(queryPosition, position),
    };
    return createHtml("button", attributes, escapeToken(token));
  }

  function getWeight(query, key) {
    return pattern.getWeight(query, key);
  }

  function isMasked(query, key) {
    return key > query && getWeight(query, key) === 0;
  }

  function describeToken(position) {
    return `${escapeToken(tokens[position])} (${position})`;
  }

  function describeCell(query, key) {
    if (!pattern) return "";
    const error = pattern.maxError ? ` ± ${formatNumber(pattern.maxError)}` : "";
    const value = isMasked(query, key) ? "masked" : formatNumber(getWeight(query, key)) + error;
    return `${describeToken(query)} → ${describeToken(key)}: ${value}`;
  }

  function describeQuery() {
    const weights = createRange(tokens.length).map((key) => getWeight(queryPosition, key));
    if (pattern.maxError && !weights.some(Boolean)) return `No weight exceeds ${formatNumber(pattern.maxError)}.`;
    const strongestLink = describeCell(queryPosition, weights.indexOf(Math.max(...weights)));
    // An attention sink or an edit changes the sum.
    const rowSum = weights.reduce((sum, weight) => sum + weight);
    const hasOtherSum = !pattern.maxError && Math.abs(rowSum - 1) > ROW_SUM_TOLERANCE;
    const sumNote = hasOtherSum ? `. All tokens together get ${formatPercent(rowSum)}.` : "";
    return `Strongest link: ${strongestLink}${sumNote}`;
  }

  function describeFigure() {
    return {
      title: `Attention of head ${pattern.name}`,
      swatches: [{ color: theme.warm, label: `The outlined row is the query ${describeToken(queryPosition)}.` }],
      notes: ["A cell's color is the fraction of the query's attention that the key gets."],
    };
  }

  function selectQuery(position) {
    selectTarget({ kind: "token", position });
  }

  function redrawQuery() {
    if (!pattern) return;
    for (const [key, button] of tokenButtons.entries()) {
      applyBackgroundColor(button, getWeight(queryPosition, key));
      button.classList.toggle("query", key === queryPosition);
      button.classList.toggle("future", isMasked(queryPosition, key));
    }
    statusLabel.textContent = isolateRightToLeftRuns(describeQuery());
    const matrix = drawMatrix({
      size: tokens.length,
      imageUrl,
      rowTitle: "Query: the token that looks",
      columnTitle: `Key: the token that head ${pattern.name} looks at`,
      labels: axisLabels,
      minValue: 0,
      describeCell,
      onCellClick: selectQuery,
      drawOverlay: (toPixels) => drawQueryOutline(queryPosition, toPixels),
    });
    container.replaceChildren(matrix);
  }

  function redrawPattern() {
    if (!pattern) return;
    const getColorValue = (query, key) => (isMasked(query, key) ? null : clampValue(getWeight(query, key), -1, 1));
    imageUrl = createMatrixCanvas(tokens.length, getColorValue).toDataURL();
    redrawQuery();
  }

  async function showHead(name, { isUserAction }) {
    requestedName = name;
    const encoded = compressedPatterns.get(name);
    const getHeadWeight = await decodePattern(encoded, tokens.length);
    // The selection may have changed during decompression.
    if (name !== requestedName) return;
    pattern = { name, getWeight: getHeadWeight, maxError: encoded.isCoarse ? 0.5 / encoded.stepsPerUnit : 0 };
    headMenu.value = name;
    redrawPattern();
    if (isUserAction) revealElement(viewer);
  }

  subscribeToTarget("token", ({ position }) => {
    if (position >= tokens.length) return;
    queryPosition = position;
    redrawQuery();
  });
  subscribeToHeads(headNames, showHead);
  const thumbnailGrid = data.thumbnails && renderThumbnails(headNames, data.maxHeadCount, data.thumbnails);
  selectDefaultKey(data.head, (key) => compressedPatterns.has(key));
  return thumbnailGrid ? createHtml("div", { class: "row" }, thumbnailGrid, viewer) : viewer;
}

/** Label evenly spaced tokens. If some are skipped, the labels include the position. */
function buildAxisLabels(tokens) {
  const stride = Math.ceil(tokens.length / MAX_LABEL_COUNT);
  const labeledIndices = createRange(tokens.length).filter((index) => index % stride === 0);
  return labeledIndices.map((index) => {
    const token = escapeToken(tokens[index]);
    return { index, text: stride > 1 ? `${index} ${token}` : token };
  });
}

function drawQueryOutline(query, toPixels) {
  return createSvg("rect", {
    x: toPixels(0),
    y: toPixels(query),
    width: toPixels(query + 1) - toPixels(0),
    height: toPixels(1) - toPixels(0),
    stroke: theme.warm,
    "stroke-width": 1.5,
  });
}
