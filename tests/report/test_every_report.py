"""Every kind of result fits a phone, gives keyboard and touch access to its values, and exports complete figures.

The results are mounted one after another in one page, as a live page mounts them, so the chart library loads once.
"""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect
from sample_results import get_sample_result

from microtome.causal.cell_keys import format_cell_key
from microtome.causal.effect_grid import Axis
from microtome.core.registry import ANALYSES
from microtome.core.statistics import Bounds
from microtome.report import charts, widgets
from microtome.report.modules import build_import_map, list_widget_modules
from microtome.report.page import Section, load_chart_library
from microtome.report.theme import STYLESHEET_FILE, build_chart_configs

PHONE_VIEWPORT = {"width": 390, "height": 700}
HOST_MODULE_NAMES = ("sections", "selection", "storage", "widgets")
HOST_SCRIPT = """async ([hostModules, widgetModules]) => {
  window.host = Object.assign({}, ...(await Promise.all(hostModules.map((specifier) => import(specifier)))));
  for (const [name, specifier] of widgetModules) host.registerWidget(name, (await import(specifier)).default);
  host.subscribeToUserSelection((targets) => userSelections.push(targets));
  // Recording downloads is faster than saving them.
  const createUrl = URL.createObjectURL;
  URL.createObjectURL = (blob) => createUrl((window.lastBlob = blob));
  HTMLAnchorElement.prototype.click = function () { window.lastFileName = this.download; };
}"""
MOUNT_SCRIPT = """(json) => {
  window.userSelections = [];
  host.mountSections(document.querySelector('main'), JSON.parse(json), { source: 'owner/model' });
  scrollTo(0, 0);
}"""
ARE_FIGURES_DRAWN = """[...document.querySelectorAll('figure')].every((figure) =>
  figure.querySelector(figure.querySelector('.vega-embed') ? 'svg[style*=min-width]' : 'svg'))"""
INSPECT_FIGURES = """async () => {
  const figures = [];
  for (const figure of document.querySelectorAll('figure')) {
    const container = figure.firstElementChild;
    for (const key of ['Escape', 'End']) container.dispatchEvent(new KeyboardEvent('keydown', { key, bubbles: true }));
    const tooltip = document.querySelector('#tip:not([hidden])')?.textContent;
    figure.querySelector('.exports button').click();
    const readTexts = (root, selector) => [...root.querySelectorAll(selector)].map((node) => node.textContent);
    figures.push({
      tooltip,
      fileName: lastFileName,
      svg: await lastBlob.text(),
      ticks: readTexts(figure, '.role-axis-label text, .role-legend-label text'),
      colorBars: [...figure.querySelectorAll('.role-legend:has(.role-legend-gradient), .colour-bar')].map((bar) =>
        readTexts(bar, 'text:not([opacity="0"])')),
    });
  }
  return figures;
}"""
LIST_UNREACHABLE_VALUES = """[...document.querySelectorAll('[data-tooltip]')]
  .filter((element) => !element.closest('[tabindex="0"], button, select, input, [role=button]'))
  .map((element) => element.outerHTML.slice(0, 200))"""


@pytest.fixture(scope="module")
def host_page(browser, tmp_path_factory):
    widget_modules = list_widget_modules()
    host_modules = [f"microtome/report/static/{name}.js" for name in HOST_MODULE_NAMES]
    import_map = {"imports": build_import_map([*host_modules, *widget_modules.values()])}
    file = tmp_path_factory.mktemp("host") / "host.html"
    file.write_text(
        f'<!doctype html><meta charset="utf-8"><style>{STYLESHEET_FILE.read_text()}</style><main></main>'
        f'<script>{load_chart_library()}</script><script type="importmap">{json.dumps(import_map)}</script>'
        f'<script type="application/json" id="chart-configs">{json.dumps(build_chart_configs())}</script>'
    )
    page = browser.new_page(viewport=PHONE_VIEWPORT, has_touch=True)
    page.goto(file.as_uri())
    page.evaluate(HOST_SCRIPT, [host_modules, list(widget_modules.items())])
    yield page
    page.close()


@pytest.fixture
def mount_sections(host_page):
    errors = []

    def record_error(error):
        errors.append(error.message)

    def mount_and_wait(sections):
        host_page.evaluate(MOUNT_SCRIPT, widgets.serialize_json(sections))
        host_page.wait_for_function(ARE_FIGURES_DRAWN)
        return host_page

    host_page.on("pageerror", record_error)
    yield mount_and_wait
    host_page.remove_listener("pageerror", record_error)
    assert not errors


def build_sections(result):
    return ANALYSES[result.kind].import_page_builder()(result).sections


@pytest.mark.parametrize("kind", ANALYSES)
def test_report_fits_a_phone_and_has_accessible_exportable_figures(mount_sections, kind):
    page = mount_sections(build_sections(get_sample_result(kind)))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    assert page.evaluate("userSelections") == []
    assert page.evaluate(LIST_UNREACHABLE_VALUES) == []
    for figure in page.evaluate(INSPECT_FIGURES):
        name = figure["fileName"]
        assert re.fullmatch(r"model-\w[\w.-]+\.svg", name)
        assert figure["tooltip"], name
        title, *texts = [text for text in ElementTree.fromstring(figure["svg"]).itertext() if text.strip()]
        assert title.split()[0] in " ".join(texts), name
        assert "owner/model" in " ".join(texts), name
        assert not re.search(r"file:|var\(--", figure["svg"]), name
        assert not [tick for tick in figure["ticks"] if re.search(r"\de(\+|[-−][1-4]$)", tick)], name
        assert all("0" in labels for labels in figure["colorBars"]), name


def test_keyboard_reads_every_cell_and_selects_a_head(mount_sections):
    grid = np.arange(6.0).reshape(2, 3)
    page = mount_sections([Section("Grid", "", [charts.build_heatmap("Values", grid, unit="Value")])])
    page.locator("figure > .scroll").focus()
    for (layer, head), value in np.ndenumerate(grid):
        page.keyboard.press("ArrowRight")
        expect(page.locator("#tip")).to_have_text(f"Layer: {layer}\nHead: {head}\nValue: {value:g}")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    assert page.evaluate("userSelections") == [[{"kind": "head", "layer": 0, "index": 2}]]


def test_a_dense_heatmap_has_few_elements_and_readable_selectable_cells(mount_sections):
    grid = np.random.default_rng(0).uniform(-1, 1, size=(80, 64))
    grid[0, 1] = np.nan
    grid[1, 1] = 0.123456
    heatmap = charts.build_heatmap("Values", grid, unit="Value", bounds=Bounds(grid - 1, grid + 1), signed=True)
    assert len(widgets.serialize_json(heatmap)) < 250_000
    page = mount_sections([Section("Grid", "", [heatmap])])
    expect(page.locator("[data-rows]")).to_be_attached()
    assert page.locator("figure *").count() < 500

    page.locator("figure > .scroll").focus()
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#tip")).to_have_text("Layer: 0\nHead: 1\nnot measured")
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#tip")).to_have_text("Layer: 1\nHead: 1\nValue: 0.1235\n95% interval: -0.877 to 1.12")
    assert page.evaluate("userSelections") == [[{"kind": "head", "layer": 1, "index": 1}]]
    outline_box = page.locator('[data-key="1.1"]').bounding_box()
    cursor_box = page.locator("#value-cursor").bounding_box()
    assert outline_box == pytest.approx(cursor_box, abs=2)


def test_tap_shows_the_value_and_scrolls_to_the_details(mount_sections):
    page = mount_sections(build_sections(get_sample_result("direct")))
    page.locator('[data-key="mlp.1"]').first.tap()
    expect(page.locator("#tip")).to_contain_text("Layer: 1\nHead: mlp")
    expect(page.locator("#tip")).to_be_in_viewport(ratio=1)
    expect(page.locator(".behind h3")).to_have_text("The prompts behind mlp.1")
    expect(page.locator(".behind td").first).to_be_in_viewport()
    assert page.evaluate("userSelections") == [[{"kind": "mlp", "layer": 1}]]


def test_selection_survives_remounting_and_replaced_widgets_are_disposed(mount_sections):
    sections = build_sections(get_sample_result("ablate"))
    page = mount_sections(sections)
    page.evaluate("host.selectKey('0.1@2')")
    old_heading = page.locator(".behind h3").element_handle()
    mount_sections(sections)
    expect(page.locator(".behind h3")).to_have_text("The prompts behind 0.1")
    assert page.evaluate("host.getSelectedTarget('token')") == {"kind": "token", "position": 2}
    old_text = old_heading.text_content()
    page.evaluate("host.selectKey('1.3')")
    expect(page.locator(".behind h3")).to_have_text("The prompts behind 1.3")
    assert old_heading.text_content() == old_text


def test_store_uses_the_supplied_backend(host_page):
    script = """() => {
      const values = { count: 1 };
      host.setStorageBackend({ readValue: (key) => values[key], writeValue: (key, value) => (values[key] = value) });
      host.createStore('count', 0, () => {}).updateValue((count) => count + 1);
      return [values.count, localStorage.getItem('microtome:count')];
    }"""
    assert host_page.evaluate(script) == [2, None]


@pytest.mark.parametrize(
    ("tokens", "expected_order"),
    [
        (["<s>", "שלום", " עולם", " in", " English", " טוב"], [5, 3, 4, 2, 1, 0]),
        (["He", " said", " مرحبا", ",", " بك", " twice"], [0, 1, 4, 3, 2, 5]),
    ],
)
def test_token_strip_is_in_reading_order(mount_sections, tokens, expected_order):
    page = mount_sections([Section("Text", "", [widgets.build_token_strip(tokens)])])
    left_edges = page.locator(".token").evaluate_all("(spans) => spans.map((span) => span.getBoundingClientRect().x)")
    assert np.argsort(left_edges).tolist() == expected_order


def test_logarithmic_axes_have_plain_numbers(mount_sections):
    series = {"loss": [(10.0**exponent, 10.0 ** (exponent - 3)) for exponent in np.linspace(0, 8, 25)]}
    chart = charts.build_line_chart("Loss", series, x="Step", y="Loss", x_scale="log", y_scale="log")
    (figure,) = mount_sections([Section("Curve", "", [chart])]).evaluate(INSPECT_FIGURES)
    assert {"0.001", "10"} <= set(figure["ticks"])
    assert not [tick for tick in figure["ticks"] if "e" in tick]


@pytest.mark.parametrize(
    ("by", "labels", "expected_key"),
    [
        ("head-position", {"Layer": "3", "Head": "5", "Position": "4 ·the"}, "3.5@4"),
        ("mlp-position", {"Layer": "3", "Position": "last"}, "mlp.3@last"),
        ("expert", {"Layer": "3", "Expert": "5"}, "expert.3.5"),
        ("resid", {"Layer": "3", "Position": "4 ·the"}, "cell:0@4"),
        ("k", {"Layer": "3", "Key-value head": "1"}, "cell:0,0"),
    ],
)
def test_cell_key_names_only_the_component_that_was_patched(by, labels, expected_key):
    axes = [Axis(name, [label]) for name, label in labels.items()]
    result = replace(get_sample_result("patch"), by=by, axes=axes)
    assert format_cell_key(result, (0,) * len(axes)) == expected_key
