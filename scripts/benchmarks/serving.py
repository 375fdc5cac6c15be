"""Serving a model cascade: false alarms on stationary inputs, throughput under threads, and memory over time."""

import logging
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import pandas as pd
import psutil

from idkrun import StreamCascade, fit_policy
from idkrun.streams.output_validation import ModelCallable
from idkrun.streams.policy import Policy
from scripts.benchmarks.rows import BenchmarkRow, TableRow
from scripts.benchmarks.synthetic_traces import DEFAULT_MODELS, TraceDistribution

_TRAINING_INPUT_COUNT = 4000
_STATIONARY_INPUT_COUNT = 1_000_000
_FIT_COUNT = 3
_THREAD_COUNT = 16
_MODEL_WAIT_SECONDS = 0.01
_REQUESTS_PER_THREAD = 100
_MEMORY_PASS_COUNT = 10
_INDEPENDENT_INPUTS = TraceDistribution(repeat_probability=0)


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield the false alarms of three kinds of traffic, then the throughput and the memory."""
    yield _count_false_alarms("Independent inputs, stateless policy", _INDEPENDENT_INPUTS, sequential=False)
    yield _count_false_alarms("Autocorrelated labels, stateless policy", TraceDistribution(), sequential=False)
    yield _count_false_alarms("Autocorrelated labels, stateful policy", TraceDistribution(), sequential=True)
    policy = fit_policy(_INDEPENDENT_INPUTS.generate_trace(_TRAINING_INPUT_COUNT, seed=0))
    models = _make_replay_models(_INDEPENDENT_INPUTS.generate_trace(_STATIONARY_INPUT_COUNT, seed=100))
    yield _measure_thread_speedup(policy, models)
    yield _measure_memory_growth(policy, models)


def _make_replay_models(trace: pd.DataFrame) -> dict[str, ModelCallable]:
    """Return models that take a row index of `trace`."""
    columns_by_name = {name: (trace[f"{name}_prediction"], trace[f"{name}_confidence"]) for name in DEFAULT_MODELS}
    return {name: list(zip(*columns, strict=True)).__getitem__ for name, columns in columns_by_name.items()}


def _count_false_alarms(description: str, distribution: TraceDistribution, sequential: bool) -> TableRow:
    """Serve stationary inputs with each of `_FIT_COUNT` policies, and count the alarms that are logged."""
    models = _make_replay_models(distribution.generate_trace(_STATIONARY_INPUT_COUNT, seed=100))
    handler = BufferingHandler(capacity=_STATIONARY_INPUT_COUNT)
    logging.getLogger("idkrun").addHandler(handler)
    cost_ratios = []
    for seed in range(_FIT_COUNT):
        policy = fit_policy(distribution.generate_trace(_TRAINING_INPUT_COUNT, seed), sequential=sequential)
        cascade = StreamCascade.load(policy, models)
        for row_index in range(_STATIONARY_INPUT_COUNT):
            cascade.classify(row_index)
        cost_ratios.append(cascade.usage().mean_cost / policy.expected_cost)
    logging.getLogger("idkrun").removeHandler(handler)

    codes = [record.alarm_code for record in handler.buffer if getattr(record, "alarm_active", False)]
    cells = {
        "Traffic": description,
        "Alarms": ", ".join(f"{codes.count(code)} `{code}`" for code in sorted(set(codes))) or "0",
        "Cost / expected cost": f"{min(cost_ratios):.2f} to {max(cost_ratios):.2f}",
    }
    return TableRow(
        f"False alarms of {_FIT_COUNT} policies, on {_STATIONARY_INPUT_COUNT:,} stationary inputs each", cells
    )


def _run_after_wait(model: ModelCallable, row_index: int) -> object:
    time.sleep(_MODEL_WAIT_SECONDS)
    return model(row_index)


def _measure_thread_speedup(policy: Policy, models: dict[str, ModelCallable]) -> TableRow:
    """Compare the model calls per second of one thread and of `_THREAD_COUNT`, with a serving log."""
    waiting_models = {name: partial(_run_after_wait, model) for name, model in models.items()}
    call_rates = []
    for thread_count in (1, _THREAD_COUNT):
        with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(thread_count) as pool:
            cascade = StreamCascade.load(policy, waiting_models, log_path=Path(directory) / "served.jsonl")
            start_time = time.perf_counter()
            answers = list(pool.map(cascade.classify, range(thread_count * _REQUESTS_PER_THREAD)))
            call_rates.append(sum(len(answer.models) for answer in answers) / (time.perf_counter() - start_time))
    workload = f"Throughput of {_THREAD_COUNT} threads against one, with a log, on models that wait 10 ms"
    return TableRow("Load", {"Measurement": workload, "Result": f"{call_rates[1] / call_rates[0]:.1f}x"})


def _measure_memory_growth(policy: Policy, models: dict[str, ModelCallable]) -> TableRow:
    """Return the growth of the resident size from the first pass over the inputs to the last."""
    cascade = StreamCascade.load(policy, models)
    resident_sizes = []
    for _ in range(_MEMORY_PASS_COUNT):
        for row_index in range(_STATIONARY_INPUT_COUNT):
            cascade.classify(row_index)
        resident_sizes.append(psutil.Process().memory_info().rss)
    workload = f"Growth of memory from input {_STATIONARY_INPUT_COUNT:,} to input {cascade.usage().inputs:,}"
    return TableRow(
        "Load", {"Measurement": workload, "Result": f"{(resident_sizes[-1] - resident_sizes[0]) / 1000:.0f} kB"}
    )
