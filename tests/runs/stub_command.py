"""The real command line, running `StubExperiment`: `python -m tests.runs.stub_command CONTROL_DIRECTORY OPTIONS`."""

import sys
from functools import partial

from idkrun.cli.main import cli, main

# These must be imported after `main` starts, as in a real command, because the order of exit handlers depends on it.
lazy from idkrun import experiments
lazy from idkrun.runs import report
lazy from tests.runs.stub_experiment import StubExperiment


def install_stub_experiment(control_directory):
    """Make every experiment command build a `StubExperiment`, which has no bundled defaults to compare against."""
    experiments.build_experiment = lambda *_: StubExperiment(control_directory)
    report.list_assignments = lambda _: []


if __name__ == "__main__":
    cli.callback = partial(install_stub_experiment, sys.argv[1])
    sys.argv[1] = "overhead"
    main()
