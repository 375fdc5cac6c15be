"""The service in docs/serving.md: served on loopback under concurrent load, then checked, refitted and reloaded."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

GUIDE_PATH = Path(__file__).parents[1] / "docs" / "serving.md"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
CLIENT_COUNT = 8
TIMEOUT_SECONDS = 120


def run_script(script, directory):
    result = subprocess.run(["bash", "-euc", script], cwd=directory, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return " ".join(result.stdout.split())


@contextmanager
def serve_app(directory):
    """Run app.py in `directory` on a free loopback port, and yield the port. Requests queue until it has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(listener.fileno()), "--log-level", "error"]
        server = subprocess.Popen(command, cwd=directory, env=ENVIRONMENT, pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    with server:
        try:
            yield port
        finally:
            server.terminate()


def send_request(port, method, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        assert response.status == 200
        return json.load(response)


def compute_served_error(port, inputs):
    """Return the fraction of `inputs` whose sign the service gets wrong, under `CLIENT_COUNT` concurrent clients."""
    paths = [f"/classify?{urlencode({'x': x, 'request_id': index})}" for index, x in enumerate(inputs)]
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        labels = list(pool.map(lambda path: send_request(port, "GET", path)["label"], paths))
    return np.mean(labels != (inputs > 0))


@pytest.mark.manual
def test_service_survives_drift_by_check_refit_and_reload(tmp_path):
    for script in re.findall(r"^```sh\n(.*?)^```", GUIDE_PATH.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL):
        run_script(script, tmp_path)
    app_path = tmp_path / "app.py"
    app_path.write_text(app_path.read_text().replace("sample_rate=0.05", "sample_rate=0.9"))  # Needs fewer requests.
    rng = np.random.default_rng(5)

    with serve_app(tmp_path) as port:
        assert compute_served_error(port, rng.normal(size=1000)) < 0.025
        usage = send_request(port, "GET", "/usage")
        assert usage["inputs"] == len((tmp_path / "served.jsonl").read_text().splitlines()) == 1000
        assert usage["active_alarms"] == []
        assert "No violation" in run_script("sh maintain.sh", tmp_path)

        # Inputs closer to 0 are harder for `small`.
        (tmp_path / "served.jsonl").rename(tmp_path / "rotated.jsonl")
        compute_served_error(port, rng.normal(scale=0.1, size=2000))
        assert "confidence_shift" in send_request(port, "GET", "/usage")["active_alarms"]
        assert "is violated" in run_script("sh maintain.sh", tmp_path)

        send_request(port, "POST", "/reload")
        assert compute_served_error(port, rng.normal(scale=0.1, size=1500)) < 0.025
        assert send_request(port, "GET", "/usage")["active_alarms"] == []
