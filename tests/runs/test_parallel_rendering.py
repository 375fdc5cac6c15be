"""Tests that figures are rendered in forks only by a single-threaded process, and are the same in any process."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import idkrun
from idkrun.runs import execution, report
from idkrun.runs.execution import ExecutionOptions
from idkrun.runs.runner import execute_experiment
from tests.runs.stub_experiment import StubExperiment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Figures are rendered in parallel only on Linux.")

REPOSITORY_ROOT = Path(__file__).parents[2]
# Runs the command line, and prints a line for each fork.
FORK_LOGGING_PROGRAM = """
import os, sys
from idkrun.cli.main import main
os.register_at_fork(after_in_parent=lambda: print("FORKED", file=sys.stderr))
main()
"""
THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "JE_ARROW_MALLOC_CONF")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    """A copy of the environment without the variables that `allow_fork` sets."""
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    monkeypatch.setattr(os, "environ", environment)


@pytest.fixture
def background_thread():
    stop_event = threading.Event()
    thread = threading.Thread(target=stop_event.wait)
    thread.start()
    yield thread
    stop_event.set()
    thread.join()


def read_figure_files(output_path):
    return {path.name: path.read_bytes() for path in output_path.iterdir() if path.suffix in (".png", ".pdf")}


def test_command_renders_identical_figures_in_forks_without_warning(tmp_path):
    arguments = ["sweep-lambda", "--scenarios", "20", "--jobs", "2", "--out", tmp_path / "forked"]
    command = [sys.executable, "-W", "always::DeprecationWarning", "-c", FORK_LOGGING_PROGRAM, *arguments]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=os.environ, capture_output=True, text=True, check=True)
    assert process.stderr.count("FORKED") == 2
    assert "Warning" not in process.stderr

    expected = read_figure_files(idkrun.run("sweep-lambda", out=tmp_path / "serial", scenarios=20).folder)
    assert len(set(expected.values())) == 4
    assert read_figure_files(tmp_path / "forked") == expected


@pytest.mark.parametrize("figure_count", [2, 5], ids=["serial", "spawned"])
def test_multithreaded_process_renders_identical_figures_without_forking(
    tmp_path, monkeypatch, background_thread, figure_count
):
    monkeypatch.setattr(report, "list_assignments", lambda settings: [])
    monkeypatch.setattr(execution, "run_in_forked_workers", lambda *_: pytest.fail("The process forked."))

    def render_figure_files(directory_name, options):
        experiment = StubExperiment(tmp_path, task_count=1, figure_count=figure_count)
        run_result = execute_experiment(experiment, tmp_path / directory_name, options, False, None)
        return read_figure_files(run_result.folder)

    expected = render_figure_files("serial", ExecutionOptions(jobs=1))
    assert len(set(expected.values())) == 2 * figure_count
    assert render_figure_files("parallel", ExecutionOptions(jobs=2, allow_fork=True)) == expected
