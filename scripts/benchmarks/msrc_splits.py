"""The train-test splits of `idkrun msrc`, for benchmarks that evaluate methods on the same rows."""

from collections.abc import Iterator
from typing import NamedTuple

from idkrun.experiments import build_experiment
from idkrun.experiments.msrc.trials import TrialExperiment
from idkrun.runs.config_loading import ConfigSource
from idkrun.stages.dataset import StagedDataset
from idkrun.stages.protocols import MethodOptions


class StagedSplit(NamedTuple):
    """A training set, a test set, and the options with which a method is fitted."""

    train: StagedDataset
    test: StagedDataset
    options: MethodOptions


def iterate_msrc_splits(dataset_name: str, split_count: int) -> Iterator[StagedSplit]:
    """Yield the first `split_count` splits of `idkrun msrc --dataset dataset_name`."""
    experiment = build_experiment("msrc", [ConfigSource("benchmark", {"dataset": dataset_name})])
    assert isinstance(experiment, TrialExperiment)
    for trial in range(split_count):
        train, test = experiment.make_train_test_split(trial)
        yield StagedSplit(train, test, experiment.make_method_options(trial))
