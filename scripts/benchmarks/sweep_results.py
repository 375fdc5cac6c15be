"""Execution of the bundled sweeps over several seeds, and formatting of their results."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from idkrun.experiments import build_experiment, get_experiment_name
from idkrun.runs.config_loading import BUNDLED_CONFIG_DIRECTORY, ConfigSource, load_config_file
from idkrun.runs.execution import ExecutionOptions, run_tasks

SEEDS = range(3)


def run_sweep(config_name: str, **overrides: Any) -> pd.DataFrame:
    """Return the results.csv table of the bundled configuration `config_name`, with `overrides` applied."""
    config = load_config_file(BUNDLED_CONFIG_DIRECTORY / f"{config_name}.yaml")
    sweep = build_experiment(get_experiment_name(config), [config, ConfigSource("benchmark", overrides)])
    tasks = sweep.list_tasks()
    results_by_task = dict(run_tasks(sweep, tasks, ExecutionOptions()))
    # `run_tasks` yields in order of completion.
    return sweep.combine_results({task: results_by_task[task] for task in tasks})["results.csv"]


def run_sweep_per_seed(config_name: str, **overrides: Any) -> list[pd.DataFrame]:
    """Return `run_sweep` for each of `SEEDS`, with a row per swept value and columns keyed by (metric, policy)."""
    runs = []
    for seed in SEEDS:
        table = run_sweep(config_name, seed=seed, **overrides)
        runs.append(table.pivot(index=table.columns[0], columns="policy"))
    return runs


def format_mean_over_seeds(values: ArrayLike, unit: str = "") -> str:
    """Format the mean of `values` (n_seeds,) in `unit`, plus or minus half of their range."""
    array = np.asarray(values)
    return f"{array.mean():z.1f}{unit} ± {np.ptp(array) / 2:.1f}"


def format_saving(runs: list[pd.DataFrame], policy: str, baseline: str) -> str:
    """Format the response time that `policy` saves over `baseline` in `runs`: its mean and range over the sweep."""
    # (n_seeds, n_swept_values)
    percent_savings = np.array([100 * (1 - run["mean_time", policy] / run["mean_time", baseline]) for run in runs])
    mean_saving = format_mean_over_seeds(percent_savings.mean(axis=1), unit="%")
    saving_by_value = percent_savings.mean(axis=0)
    return f"{mean_saving} ({saving_by_value.min():z.1f} to {saving_by_value.max():z.1f})"
