"""Fast evaluation of many candidate threshold cascades on a trace, for the grid search."""

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.streams.rule.dtypes import StructuredArray
from idkrun.streams.rule.voting import add_vote
from idkrun.streams.sentinels import FAILED, NONE

# Indices into the last axis of the statistics.
_LOSS = 0
_DISCORDANT_COUNT = 1
_COST = 2


@compile_kernel(_nrt=False)
def accumulate_cascade_statistics(
    cascades: StructuredArray,
    trace_arrays: tuple[Ints, Bools, Ints, Floats],
    target_arrays: tuple[Ints, Floats, Bools],
    model_costs: Floats,
    statistics: Floats,
) -> None:
    """Run every cascade on a trace, and add its per-fold totals to `statistics`.

    The predictions equal those of `threshold_cascade.run_threshold_cascade` without a deadline or audits.

    Args:
        cascades: Records (n_cascades,) with the fields `length`, `order`, `thresholds`, `stage_decay`, `stride`,
            `temporal_decay` and `thresholds_include_history`.
        trace_arrays: The fold indices (n_rows,), the sequence start mask (n_rows,), the predicted labels
            (n_models, n_rows) and the vote weights (n_models, n_rows).
        target_arrays: The target labels, the loss of an error on each row, and the error mask of the reference model,
            each (n_rows,).
        model_costs: The cost of each model on each row (n_models, n_rows).
        statistics: The output (n_cascades, n_folds, 3): the loss, the number of discordant rows (where exactly one of
            the cascade and the reference model is correct), and the cost.
    """
    folds, sequence_start_mask, predictions, vote_weights = trace_arrays
    target_labels, row_losses, reference_error_mask = target_arrays
    row_count = len(sequence_start_mask)
    for cascade_index in range(len(cascades)):
        cascade = cascades[cascade_index]
        predicted_label = NONE
        predicted_margin = 0.0
        prediction_age = 0
        # Totals over the current block of rows of one fold.
        loss = 0.0
        discordant_count = 0
        cost = 0.0
        for row in range(row_count):
            prediction_age += 1
            if sequence_start_mask[row] or prediction_age >= cascade.stride or predicted_label == NONE:
                prediction_age = 0
                history_margin = 0.0 if sequence_start_mask[row] else predicted_margin * cascade.temporal_decay
                leading_label = predicted_label
                margin = history_margin if cascade.thresholds_include_history else 0.0
                decay = 1.0
                has_vote = False
                for stage in range(cascade.length):
                    model_index = cascade.order[stage]
                    cost += model_costs[model_index, row]
                    label = predictions[model_index, row]
                    if label != FAILED:
                        weight = vote_weights[model_index, row]
                        leading_label, margin = add_vote(leading_label, decay * margin, label, weight)
                        decay = cascade.stage_decay
                        has_vote = True
                        if margin >= cascade.thresholds[stage]:
                            break
                if not cascade.thresholds_include_history:
                    leading_label, margin = add_vote(predicted_label, history_margin, leading_label, margin)
                predicted_label = leading_label if has_vote else NONE
                predicted_margin = margin if has_vote else 0.0

            # Adding booleans avoids a branch that the processor cannot predict.
            is_error = predicted_label != target_labels[row]
            loss += is_error * row_losses[row]
            discordant_count += is_error != reference_error_mask[row]

            fold = folds[row]
            if row + 1 == row_count or folds[row + 1] != fold:
                statistics[cascade_index, fold, _LOSS] += loss
                statistics[cascade_index, fold, _DISCORDANT_COUNT] += discordant_count
                statistics[cascade_index, fold, _COST] += cost
                loss = 0.0
                discordant_count = 0
                cost = 0.0
