"""A minimal experiment whose tasks can be made to block or fail, and which logs each task that it finishes."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

from idkrun.errors import InputError
from idkrun.runs import figures
from idkrun.runs.experiment import Experiment, ReportSection, make_task_rng
from idkrun.runs.settings import InputFile, SeededSettings


class StubSettings(SeededSettings):
    seed: int = 0
    task_count: int = 6
    figure_count: int = 1
    data: InputFile | None = None
    column_name: str = "mean"
    rejecting_method: str | None = None  # The method that raises `InputError`: "run_task" or "combine_results".


class StubExperiment(Experiment):
    """An experiment controlled by files in `control_directory`, which are not part of the run's identity.

    Task N fails if the file `fail-N` exists, and blocks while the file `block-N` exists.
    """

    title = "Stub"
    settings_type = StubSettings

    def __init__(self, control_directory, **settings):
        super().__init__(StubSettings(experiment="stub", **settings))
        self.control_directory = Path(control_directory)
        self.log_path = self.control_directory / "log"

    def read_finished_task_indices(self):
        """Return the sorted indices of the logged tasks, with one entry for each execution."""
        if not self.log_path.exists():
            return []
        return sorted(map(int, self.log_path.read_text().split()))

    def estimate_total_seconds(self):
        return 0.0

    def list_tasks(self):
        return [(index,) for index in range(self.settings.task_count)]

    def run_task(self, task):
        (index,) = task
        if self.settings.rejecting_method == "run_task" and index == 3:
            raise InputError("injected input error")
        if (self.control_directory / f"fail-{index}").exists():
            raise ZeroDivisionError("injected failure")
        while (self.control_directory / f"block-{index}").exists():
            time.sleep(0.02)
        with self.log_path.open("a") as log_file:
            log_file.write(f"{index}\n")
        rng = make_task_rng(self.settings.seed, index)
        return {"mean": np.array(rng.normal(size=100).mean())}

    def combine_results(self, results):
        if self.settings.rejecting_method == "combine_results":
            raise InputError("injected input error")
        means = [float(result["mean"]) for result in results.values()]
        return {"results.csv": pd.DataFrame({"task": range(len(means)), self.settings.column_name: means})}

    @classmethod
    def draw_figures(cls, settings, tables):
        figure_by_stem = {}
        for index in range(settings.figure_count):
            figure, [axes] = figures.create_subplots()
            axes.plot(tables["results.csv"][settings.column_name] + index)
            axes.set_ylabel(settings.column_name)
            figure_by_stem[f"figure-{index}"] = figure
        return figure_by_stem

    @classmethod
    def build_report_sections(cls, settings, tables):
        return [ReportSection(settings.column_name, settings.column_name, tables["results.csv"])]
