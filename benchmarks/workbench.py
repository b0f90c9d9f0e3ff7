"""The workbench's latency from an edit to its predictions, and its server's memory over many requests.

Both parts start `microtome serve`. The latency is measured in Chromium, from the click on Ablate to the first frame
that shows the new predictions, while the open view recomputes too. Each click ablates another head, so no result is
cached. The script fails if the median exceeds three forward passes plus 100 ms, or if memory grows.

    python benchmarks/workbench.py [--model MODEL] [--memory-model MODEL] [--requests COUNT]
"""

import argparse
import shutil
import sys
import time
from statistics import median

import torch
from harness import print_table_header, print_table_row
from playwright.sync_api import sync_playwright
from transformers import AutoModelForCausalLM
from workbench_client import request_view, start_server

# With the start token, 20 tokens of gpt2.
PROMPT = "On a cold day, when Mary and John went to the store, John gave it to"
MAX_FORWARD_PASS_COUNT = 3
MAX_OVERHEAD_SECONDS = 0.1
# Of the resident memory, over the second half of the requests. The first half fills the result cache.
MAX_GROWTH_FRACTION = 0.02
# One cycle of the memory test. Most requests of a session are predictions.
VIEW_CYCLE = ["attention", "lens", "direct", "generate", *["predictions"] * 46]
MEMORY_SAMPLE_COUNT = 4

# Clicks the button, and resolves to the seconds until the frame after the predictions are complete.
TIME_CLICK_SCRIPT = """(button) => new Promise((resolve, reject) => {
  const panel = document.querySelector('[data-testid=predictions]');
  const startTime = performance.now();
  const observer = new MutationObserver(() => {
    if (panel.dataset.status === 'running') return;
    observer.disconnect();
    if (panel.dataset.status !== 'done') reject(new Error(panel.textContent));
    requestAnimationFrame(() => resolve((performance.now() - startTime) / 1000));
  });
  observer.observe(panel, { attributeFilter: ['data-status'] });
  button.click();
})"""


def wait_for_jobs(page):
    page.wait_for_function("!document.querySelector('[data-status=running]')")


def measure_edit_latencies(url, edit_count):
    """Return the prompt's token count, and the seconds from each edit to its predictions."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(url)
        page.locator("body[data-ready]").wait_for()
        page.get_by_role("textbox", name="Prompt", exact=True).fill(PROMPT)
        wait_for_jobs(page)
        token_count = page.get_by_test_id("prompt-tokens").locator(".token").count()
        head_buttons = page.get_by_test_id("components").get_by_role("button", name="Head ")
        ablate_button = page.get_by_test_id("selection").get_by_role("button", name="Ablate")
        latencies = []
        # Evenly spaced heads, since an edit in a late layer could be cheaper.
        for head_index in torch.linspace(0, head_buttons.count() - 1, edit_count).int().tolist():
            head_buttons.nth(head_index).click()
            latencies.append(ablate_button.evaluate(TIME_CLICK_SCRIPT))
            wait_for_jobs(page)
        return token_count, latencies


@torch.inference_mode()
def measure_forward_pass(model_name, token_count):
    """Return the median seconds of transformers' own forward pass."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    token_ids = torch.arange(token_count)[None]
    durations = []
    for _ in range(11):
        start_time = time.perf_counter()
        model(token_ids, use_cache=False)
        durations.append(time.perf_counter() - start_time)
    return median(durations)


def compare_latency(model_name, edit_count):
    """Print the latency beside its limit, and return whether it is within the limit."""
    with start_server(model_name) as (url, _):
        token_count, latencies = measure_edit_latencies(url, edit_count)
    forward_seconds = measure_forward_pass(model_name, token_count)
    max_seconds = MAX_FORWARD_PASS_COUNT * forward_seconds + MAX_OVERHEAD_SECONDS
    rows = {
        "One forward pass in transformers": forward_seconds,
        f"Edit to predictions, median of {edit_count}": median(latencies),
        "Edit to predictions, slowest": max(latencies),
        "Limit for the median": max_seconds,
    }
    print(f"\n{model_name}, {token_count} tokens\n")
    print_table_header("", "Milliseconds")
    for name, seconds in rows.items():
        print_table_row(name, f"{1000 * seconds:.0f}")
    return median(latencies) <= max_seconds


def request_edited_view(url, request_index):
    """Request a view under an edit that no other request has."""
    view = VIEW_CYCLE[request_index % len(VIEW_CYCLE)]
    edit = {"kind": "head", "layer": 1, "index": 0, "operation": "scale", "value": request_index / 1000}
    state = {"prompt": {"text": f"Prompt {request_index // 10} is about"}, "edits": [edit]}
    options = {"max_tokens": 3} if view == "generate" else {}
    request_view(url, view, state, options)


def measure_memory(model_name, request_count):
    """Print the server's resident memory as requests accumulate, and return whether it is flat."""
    sample_interval = request_count // MEMORY_SAMPLE_COUNT
    resident_bytes = []
    print(f"\n{model_name}\n")
    with start_server(model_name) as (url, process):
        print_table_header("Requests", "Resident MB")
        for request_index in range(1, request_count + 1):
            request_edited_view(url, request_index)
            if request_index % sample_interval == 0:
                resident_bytes.append(process.memory_info().rss)
                print_table_row(f"{request_index:,}", f"{resident_bytes[-1] / 1e6:.0f}")
    midpoint_bytes = resident_bytes[MEMORY_SAMPLE_COUNT // 2 - 1]
    return resident_bytes[-1] <= (1 + MAX_GROWTH_FRACTION) * midpoint_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--memory-model", default="EleutherAI/pythia-70m")
    parser.add_argument("--edits", type=int, default=9, help="0 skips the latency")
    parser.add_argument("--requests", type=int, default=1000, help="0 skips the memory")
    arguments = parser.parse_args()
    failures = []
    if arguments.edits and not compare_latency(arguments.model, arguments.edits):
        failures.append("The median latency exceeds its limit.")
    if arguments.requests and not measure_memory(arguments.memory_model, arguments.requests):
        failures.append(f"Memory grew by more than {MAX_GROWTH_FRACTION:.0%} over the second half of the requests.")
    sys.exit(" ".join(failures) or None)


if __name__ == "__main__":
    main()
