"""`Trace`: the outputs of several models on each input, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.streams.sentinels import FAILED, NONE

UNLABELED = -1  # In `Trace.y_true`: the input has no true label.


@dataclass(frozen=True)
class Trace:
    """The outputs of several models on inputs in time order. A label is stored as its index in `class_labels`.

    A correctness-only trace records only whether each model was correct. Its `class_labels` is None, its `y_true` is
    0 throughout, and a prediction is 0 where it was correct and 1 where it was incorrect.

    Attributes:
        model_names: (n_models,)
        class_labels: (n_classes,) The text of each label, or None in a correctness-only trace.
        y_true: (n_inputs,) The true labels. Some or all may be `UNLABELED`.
        sequence_ids: (n_inputs,) The sequence that each input belongs to.
        predictions: (n_models, n_inputs) The predicted labels, or `FAILED` where a model gave no usable output.
        confidences: (n_models, n_inputs) The uncalibrated scores as recorded. A score may be infinite, and a high
            score may mean low confidence, as an entropy does. It is NaN exactly where the prediction is `FAILED`.
        times: (n_models, n_inputs) The cost of each call, in any unit.
        prerequisites: (n_models,) The index of the model that must run before each model, or `NONE`.
        has_oracle_confidence: Whether this is a correctness-only trace that was recorded without confidences. They
            are then 1 where a model was correct and 0 elsewhere, which no deployed policy can observe.
        probabilities: (n_models, n_inputs, n_classes) The class probabilities, which are 0 throughout for a model that
            gave none. None if no model did.
        literal_labels: The labels that are classes only as written: "?", and those that differ only in letter case.
        has_stream_column: Whether the source names the sequences, which declares that its rows are in serving order.
        request_ids: (n_inputs,) Set if the inputs are independent and in canonical order. It is non-decreasing, and
            equal for the copies of one request.
    """

    model_names: tuple[str, ...]
    class_labels: tuple[str, ...] | None
    y_true: Ints
    sequence_ids: Ints
    predictions: Ints
    confidences: Floats
    times: Floats
    prerequisites: tuple[int, ...]
    has_oracle_confidence: bool = False
    literal_labels: tuple[str, ...] = ()
    probabilities: Floats | None = None
    has_stream_column: bool = False
    request_ids: Ints | None = None

    def __len__(self) -> int:
        return len(self.y_true)

    @cached_property
    def sequence_start_mask(self) -> Bools:
        """A mask (n_inputs,) of the inputs that start a sequence."""
        return np.diff(self.sequence_ids, prepend=-1) != 0

    @cached_property
    def labeled_mask(self) -> Bools:
        """A mask (n_inputs,) of the inputs that have a true label."""
        return self.y_true != UNLABELED

    @cached_property
    def error_mask(self) -> Bools:
        """A mask (n_models, n_inputs) of the incorrect or failed predictions on labeled inputs."""
        return (self.predictions != self.y_true) & self.labeled_mask

    @cached_property
    def mean_costs(self) -> Floats:
        """The mean (n_models,) of each model's `times`. A constant cost is exact, with no summation error."""
        constant_mask = self.times.min(axis=1) == self.worst_case_costs
        return np.where(constant_mask, self.worst_case_costs, self.times.mean(axis=1))

    @cached_property
    def worst_case_costs(self) -> Floats:
        """The maximum (n_models,) of each model's `times`, which a deadline must allow for."""
        return self.times.max(axis=1)

    def has_probabilities(self, model_index: int) -> bool:
        """Return whether the model at `model_index` gave class probabilities."""
        return self.probabilities is not None and bool(self.probabilities[model_index].any())

    def get_dependency_chain(self, model_index: int) -> list[int]:
        """Return the indices of the transitive prerequisites of `model_index` in execution order, then itself."""
        if model_index == NONE:
            return []
        return [*self.get_dependency_chain(self.prerequisites[model_index]), model_index]

    def select_models(self, model_indices: list[int]) -> Self:
        """Return the trace of the models at `model_indices`. A prerequisite that is not selected becomes `NONE`."""
        old_prerequisites = [self.prerequisites[index] for index in model_indices]
        new_prerequisites = [
            model_indices.index(prerequisite) if prerequisite in model_indices else NONE
            for prerequisite in old_prerequisites
        ]
        return replace(
            self,
            model_names=tuple(self.model_names[index] for index in model_indices),
            predictions=self.predictions[model_indices],
            confidences=self.confidences[model_indices],
            times=self.times[model_indices],
            probabilities=None if self.probabilities is None else self.probabilities[model_indices],
            prerequisites=tuple(new_prerequisites),
        )

    def select_inputs(self, input_indices: Ints) -> Self:
        """Return the trace of the inputs at `input_indices`, which keep their sequence IDs."""
        return replace(
            self,
            y_true=self.y_true[input_indices],
            sequence_ids=self.sequence_ids[input_indices],
            request_ids=None if self.request_ids is None else self.request_ids[input_indices],
            predictions=self.predictions.take(input_indices, axis=1),
            confidences=self.confidences.take(input_indices, axis=1),
            times=self.times.take(input_indices, axis=1),
            probabilities=None if self.probabilities is None else self.probabilities.take(input_indices, axis=1),
        )

    def extract_subsequences(self, input_indices: Ints) -> Self:
        """Return the trace of the inputs at `input_indices`, with a new sequence wherever the indices skip."""
        discontinuity_mask = np.diff(input_indices, prepend=input_indices[0]) != 1
        start_mask = self.sequence_start_mask[input_indices] | discontinuity_mask
        return replace(self.select_inputs(input_indices), sequence_ids=start_mask.cumsum())

    def select_block_indices(self, sample_size: int, block_count: int) -> Ints:
        """Return about `sample_size` input indices, in `block_count` contiguous blocks spaced evenly over the trace."""
        block_length = sample_size // block_count
        block_starts = np.linspace(0, len(self) - block_length, block_count).astype(np.int64)
        return (block_starts[:, None] + np.arange(block_length)).ravel()

    def group_by_sequence(self, input_indices: Ints | None = None) -> Self:
        """Return the trace of the inputs at `input_indices` (by default all), stably sorted by sequence ID."""
        if input_indices is None:
            is_sorted = (np.diff(self.sequence_ids) >= 0).all()
            if is_sorted:
                return self
            input_indices = np.arange(len(self))
        order = np.argsort(self.sequence_ids[input_indices], kind="stable")
        return self.select_inputs(input_indices[order])

    def reorder_class_labels(self, leading_labels: Sequence[str]) -> Self:
        """Return the trace re-encoded so that `class_labels` starts with `leading_labels`, adding any that it lacks."""
        if self.class_labels is None:
            return self
        new_labels = tuple(dict.fromkeys([*leading_labels, *self.class_labels]))
        index_by_label = {label: index for index, label in enumerate(new_labels)}
        new_indices = [index_by_label[label] for label in self.class_labels]
        # FAILED is -2 and UNLABELED is -1, so as indices they select the last two entries and map to themselves.
        recoding = np.array([*new_indices, FAILED, UNLABELED], np.int32)
        probabilities = None
        if self.probabilities is not None:
            probabilities = np.zeros((*self.predictions.shape, len(new_labels)))
            probabilities[:, :, new_indices] = self.probabilities
        return replace(
            self,
            class_labels=new_labels,
            y_true=recoding[self.y_true],
            predictions=recoding[self.predictions],
            probabilities=probabilities,
        )
