"""The speed of model cascades: `StreamCascade` against scikit-fallback, and each command and call at several sizes."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from skfb.ensemble import ThresholdCascadeClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from idkrun import StreamCascade, fit_policy, record_trace
from scripts.benchmarks.rows import BenchmarkRow, SpeedComparison, Timing
from scripts.benchmarks.synthetic_traces import DEFAULT_MODELS, SyntheticModel, TraceDistribution, generate_labels
from scripts.benchmarks.timing import measure_command, measure_program, time_call

IDK_POLICY_PATH = Path(__file__).parents[2] / "tests" / "samples" / "policies" / "boundary-1.json"
BATCH_SIZES = (10_000, 100_000)
RECORDING_ROW_COUNTS = (10_000, 100_000)
# (inputs, models)
REPLAY_SHAPES = ((4_000, 6), (40_000, 6), (1_000_000, 10))

FIT_POLICY_PROGRAM = "import sys, idkrun; idkrun.fit_policy(sys.argv[1], sequential=True).save(sys.argv[2])"
CLASSIFY_BATCH_PROGRAM = """
import sys, numpy, idkrun

def predict_batch(inputs):
    return numpy.zeros(len(inputs), int), numpy.linspace(0.5, 1, len(inputs))

input_count = int(sys.argv[2])
sequence_count = int(sys.argv[3])
models = dict.fromkeys(["small", "medium", "large"], predict_batch)
cascade = idkrun.StreamCascade.load(sys.argv[1], models, batched=True)
cascade.classify_batch(range(input_count), [index % sequence_count for index in range(input_count)])
"""


class ConstantClassifier(ClassifierMixin, BaseEstimator):
    """A model that returns class 1 at `confidence` in negligible time, so that only the caller's overhead is timed."""

    classes_ = np.array([0, 1])

    def __init__(self, confidence: float) -> None:
        self.confidence = confidence
        self.probabilities_ = np.array([[1 - confidence, confidence]])

    def fit(self, X: object, y: object) -> Self:
        return self

    def predict_proba(self, X: object) -> np.ndarray:
        return self.probabilities_

    def __call__(self, x: object) -> tuple[int, float]:
        return 1, self.confidence

    def __sklearn_is_fitted__(self) -> bool:
        return True


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the runtime's overhead, then the timings of batching, recording, fitting and checking."""
    yield from _compare_classify_overhead()
    yield _time_idk_policy()
    with tempfile.TemporaryDirectory() as directory:
        yield from _time_classify_batch(Path(directory))
        yield from _time_recording(Path(directory))
        yield from _time_replay(Path(directory))


def _compare_classify_overhead() -> Iterator[SpeedComparison]:
    """Compare the time per input with scikit-fallback's, with all models above and then below its threshold."""
    x = np.zeros((1, 4))
    policy = fit_policy(TraceDistribution().generate_trace(5000, seed=0), sequential=True)
    for description, confidence, baseline_model_count in (("high", 0.999, 1), ("low", 0.5, 3)):
        models = {name: ConstantClassifier(confidence) for name in DEFAULT_MODELS}
        cascade = StreamCascade.load(policy, models)
        baseline = ThresholdCascadeClassifier(list(models.values()), 0.9, prefit=True, return_earray=False)
        seconds = time_call(partial(cascade.classify, x))
        baseline_seconds = time_call(partial(baseline.predict, x))
        mean_model_count = sum(cascade.usage().shares.values())
        workload = f"Overhead of `StreamCascade.classify`, {description} confidence"
        note = f"models run per input: {mean_model_count:.1f} against {baseline_model_count}"
        yield SpeedComparison(workload, seconds, "scikit-fallback", baseline_seconds, note)


def _time_idk_policy() -> Timing:
    """Time one input of the streams paper's policy. The input of each IDK classifier is the boundary itself."""
    classifiers = {
        f"K{index}": lambda boundary, index=index: True if index >= boundary else None for index in range(1, 5)
    }
    cascade = StreamCascade.load(IDK_POLICY_PATH, classifiers)

    def classify_and_explore() -> None:
        cascade.classify(3)
        cascade.explore()

    return Timing("`classify` and `explore`, the paper's policy", "1 input", time_call(classify_and_explore))


def _time_classify_batch(directory: Path) -> Iterator[Timing]:
    """Time a program that classifies one batch, with a stateless and a stateful policy saved in `directory`."""
    policy_path = directory / "policy.json"
    trace = TraceDistribution().generate_trace(5000, seed=0)
    for description, sequence_count in (("independent inputs", 1), ("inputs in 100 sequences", 100)):
        fit_policy(trace, max_drop=0.02, independent=sequence_count == 1).save(policy_path)
        for input_count in BATCH_SIZES:
            measurement = measure_program(CLASSIFY_BATCH_PROGRAM, policy_path, input_count, sequence_count)
            workload = "A program that calls `classify_batch` once, with stub models"
            yield Timing(workload, f"{input_count:,} {description}", *measurement)


def _time_recording(directory: Path) -> Iterator[Timing]:
    """Time `idkrun trace` on a table in `directory`, and `record_trace` with stub models."""
    rng = np.random.default_rng(3)
    table_path = directory / "table.csv"
    for row_count in RECORDING_ROW_COUNTS:
        y = generate_labels(row_count, class_count=5, repeat_probability=0.95, rng=rng)
        class_means = rng.normal(size=(5, 24)) / 2
        X = class_means[y] + rng.normal(size=(row_count, 24))
        pd.DataFrame(X.round(4)).add_prefix("x").assign(y=y).to_csv(table_path, index=False)
        measurement = measure_command(["trace", "--data", table_path, "--label", "y"])
        yield Timing("`idkrun trace`", f"{row_count:,} x 24", *measurement)

        models = {name: ConstantClassifier(0.9) for name in ("a", "b", "c")}
        seconds = time_call(partial(record_trace, models, X, y), repeat_count=1)
        yield Timing("Overhead of `record_trace`", f"{row_count:,} inputs, 3 models", seconds)


def _time_replay(directory: Path) -> Iterator[Timing]:
    """Time `idkrun replay`, `fit_policy` and `idkrun check` at each of `REPLAY_SHAPES`, with files in `directory`."""
    yield Timing("`idkrun replay`", "the bundled trace", *measure_command(["replay"], repeat_count=2))
    trace_path = directory / "trace.csv"
    policy_path = directory / "fitted_policy.json"
    for input_count, model_count in REPLAY_SHAPES:
        _write_trace(trace_path, input_count, model_count)
        size = f"{input_count:,} inputs, {model_count} models"
        yield Timing("`idkrun replay`", size, *measure_command(["replay", trace_path]))
        measurement = measure_program(FIT_POLICY_PROGRAM, trace_path, policy_path)
        yield Timing("A program that calls `fit_policy`", size, *measurement)
        yield Timing("`idkrun check`", size, *measure_command(["check", policy_path, trace_path]))


def _write_trace(path: Path, input_count: int, model_count: int) -> None:
    """Write a five-class trace with autocorrelated errors to `path`. Its `model_count` models cost from 1 to 200."""
    separations = np.linspace(1.6, 3.6, model_count)
    costs = np.geomspace(1, 200, model_count).round(1)
    models = {f"m{index}": SyntheticModel(separations[index], costs[index]) for index in range(model_count)}
    distribution = TraceDistribution(class_count=5, shared_noise_fraction=0.5, noise_autocorrelation=0.7)
    trace = distribution.generate_trace(input_count, seed=7, models=models)
    pyarrow.csv.write_csv(pa.Table.from_pandas(trace), path)
