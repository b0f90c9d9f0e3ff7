"""Start `microtome serve`, and request its views as a page does. This module does not import PyTorch."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import psutil


@contextmanager
def start_server(model_name):
    """Run `microtome serve` on the CPU, and yield its URL and process."""
    with tempfile.TemporaryDirectory() as workspace_directory:
        options = ["--no-browser", "--device", "cpu", "--workspace-directory", workspace_directory]
        command = [sys.executable, "-m", "microtome", "serve", model_name, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().strip()
                if not url:
                    sys.exit(f"`microtome serve {model_name}` printed no URL.")
                yield url, psutil.Process(process.pid)
            finally:
                process.terminate()


def request_view(url, view_name, state, options):
    """Request a view from a new tab, and return the size of the response in bytes. Exit unless it has a result."""
    address = urlsplit(url)
    [token] = parse_qs(address.query)["token"]
    request = Request(
        f"http://{address.netloc}/api/views/{view_name}",
        json.dumps({"state": state, "options": options}).encode(),
        {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
    )
    with build_opener(ProxyHandler({})).open(request) as response:
        lines = response.readlines()
    event = json.loads(lines[-1])
    if event["type"] != "result" or "error" in (event["edited"] or {}):
        sys.exit(f"The view {view_name!r} failed on the state {state}: {str(event)[:500]}")
    return sum(map(len, lines))
