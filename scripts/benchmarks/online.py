"""`StreamCascade.start_online` against BARGAIN: calls of the large model, and violations of the limit."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
lazy import BARGAIN

from idkrun import StreamCascade, load_dataset
from scripts.benchmarks.rows import BenchmarkRow, TableRow
from scripts.benchmarks.synthetic_traces import SyntheticModel, TraceDistribution

REQUIRED_PACKAGE = ("BARGAIN", ".venv/bin/pip install bargain")

_COSTS = {"small": 1, "large": 100}
_ROW_COUNTS = (1000, 3000, 8000)
_MAX_DROPS = (0.1, 0.05, 0.02)
_SEED_COUNT = 2
_SMALL_SEPARATIONS = (1.5, 2.25, 3)
_DATASET_NAMES = ("landsat", "landsat-grey", "letter")
_TRAINING_ROW_COUNT = 1400


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield a row for each source of tables, and one for all of them."""
    all_results = []
    for description, trace in _iter_traces():
        results = []
        for seed, (row_count, max_drop, _) in enumerate(product(_ROW_COUNTS, _MAX_DROPS, range(_SEED_COUNT))):
            table = trace.sample(min(row_count, len(trace)), random_state=seed)
            results.append([run(table, max_drop, seed) for run in (_run_start_online, _run_bargain)])
        all_results += results
        yield _summarize_results(description, np.array(results))
    yield _summarize_results("All", np.array(all_results))


def _iter_traces() -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield synthetic traces, then those of a logistic regression and a random forest on bundled data."""
    for separation in _SMALL_SEPARATIONS:
        models = {"small": SyntheticModel(separation, 1), "large": SyntheticModel(4, 100)}
        trace = TraceDistribution(repeat_probability=0).generate_trace(50_000, seed=0, models=models)
        yield f"Synthetic, separation {separation:g}", trace
    for name in _DATASET_NAMES:
        table = load_dataset(name).sample(frac=1, random_state=0)
        features = table.iloc[:, :-1].to_numpy()
        labels, _ = pd.factorize(table.iloc[:, -1])
        classifiers = {
            "small": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
            "large": RandomForestClassifier(random_state=0),
        }
        columns = {}
        for model_name, classifier in classifiers.items():
            classifier.fit(features[:_TRAINING_ROW_COUNT], labels[:_TRAINING_ROW_COUNT])
            probabilities = classifier.predict_proba(features[_TRAINING_ROW_COUNT:])
            columns[f"{model_name}_prediction"] = probabilities.argmax(axis=1)
            columns[f"{model_name}_confidence"] = probabilities.max(axis=1)
        yield f"`{name}`", pd.DataFrame(columns)


def _list_outputs(table: pd.DataFrame, model_name: str) -> list[tuple[int, float]]:
    return list(zip(table[f"{model_name}_prediction"], table[f"{model_name}_confidence"], strict=True))


def _run_start_online(table: pd.DataFrame, max_drop: float, seed: int) -> tuple[float, bool]:
    """Return the fraction of rows on which the large model ran, and whether the disagreement exceeded `max_drop`."""
    models = {name: _list_outputs(table, name).__getitem__ for name in _COSTS}
    cascade = StreamCascade.start_online(models, _COSTS, max_drop=max_drop, min_recall=0)
    cascade._learner.rng.seed(seed)
    labels = [answer.label for answer in cascade.classify_batch(range(len(table)))]
    return cascade.usage().shares["large"], (table.large_prediction != labels).mean() > max_drop


def _run_bargain(table: pd.DataFrame, max_drop: float, seed: int) -> tuple[float, bool]:
    """Return the results of `_run_start_online` for `BARGAIN_A`."""
    large_labels = table.large_prediction.tolist()
    proxy = BARGAIN.Proxy(verbose=False, max_workers=1)
    proxy.proxy_func = _list_outputs(table, "small").__getitem__
    oracle = BARGAIN.Oracle(verbose=False, max_workers=1)
    oracle.oracle_func = lambda row_index, label: (label == large_labels[row_index], large_labels[row_index])
    method = BARGAIN.BARGAIN_A(proxy, oracle, target=1 - max_drop, delta=0.1, verbose=False, seed=seed)
    labels, oracle_mask = method.process(list(range(len(table))), return_oracle_usage=True)
    return np.mean(oracle_mask), (table.large_prediction != labels).mean() > max_drop


def _summarize_results(description: str, results: np.ndarray) -> TableRow:
    """Return the row for `results` (n_runs, 2, 2), whose axes are the run, the method and the two results."""
    call_rates = gmean(results[:, :, 0])
    violation_counts = results[:, :, 1].sum(axis=0)
    cells = {
        "Tables": description,
        "Runs": str(len(results)),
        "Call rate": f"{call_rates[0]:.1%}",
        "BARGAIN's": f"{call_rates[1]:.1%}",
        "Ratio": f"{call_rates[0] / call_rates[1]:.2f}",
        "Violations": f"{violation_counts[0]:.0f}",
        "BARGAIN's violations": f"{violation_counts[1]:.0f}",
    }
    return TableRow("Calls of the large model by `start_online`", cells)
