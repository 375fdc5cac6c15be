"""The `idkrun trace` command."""

import shlex
from pathlib import Path

import click

from idkrun.cli.options import EXISTING_PATH, force_option, no_header_option
from idkrun.cli.printing import make_progress_bar, print_table, print_text
lazy from idkrun.experiments.demo_trace.from_table import DemoTraceOptions, build_demo_trace, summarize_models
lazy from idkrun.storage import check_output_path, write_file_atomically
lazy from idkrun.tables.table import read_table
lazy from idkrun.tables.writing import format_csv

_MAX_SEED = 2**32 - 1  # The limit of scikit-learn's `random_state`.


@click.command(epilog="\b\nExample: idkrun trace --data sensors.csv --label state --out trace.csv")
@click.option("--data", type=EXISTING_PATH, required=True, help="A table of features, with its rows in time order.")
@click.option("--label", metavar="COLUMN", required=True, help="The column of true class labels.")
@click.option(
    "--stream", metavar="COLUMN", help="The column that identifies each row's sequence. [default: stream, if present]"
)
@click.option("--ignore", metavar="COLUMNS", help="Columns to exclude from the features, such as id,notes or 1-2.")
@click.option(
    "--train-share",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.3,
    show_default=True,
    help="The fraction of the rows, from the start, to train on.",
)
@click.option(
    "--seed", type=click.IntRange(0, _MAX_SEED), default=0, show_default=True, help="The random seed of the models."
)
@click.option(
    "--out", type=click.Path(path_type=Path), default="trace.csv", show_default=True, help="The trace file to write."
)
@no_header_option
@force_option
def trace(
    data: Path,
    label: str,
    stream: str | None,
    ignore: str | None,
    train_share: float,
    seed: int,
    out: Path,
    header: bool,
    force: bool,
) -> None:
    """Fit tree models on a table, and record a trace.

    Six tree models, from a decision stump to a random forest, are trained on the leading rows. Their predictions,
    confidences and times on the remaining rows are written as a trace, from which `idkrun replay` estimates the
    savings of a model cascade. To record a trace of your own models, call idkrun.record_trace from Python.
    """
    check_output_path(out, force)
    table = read_table(data, header, required_columns=[label, stream or "", ignore or ""])
    options = DemoTraceOptions(
        label_column=label, sequence_column=stream, ignored_columns=ignore, train_fraction=train_share, seed=seed
    )
    trace_frame = build_demo_trace(table, options, lambda model_count: make_progress_bar(model_count, "Models"))
    write_file_atomically(out, format_csv(trace_frame))
    print_table(["model", "µs per input", "error"], summarize_models(trace_frame))
    print_text(f"Recorded {len(trace_frame):,} inputs. Next: idkrun replay {shlex.quote(str(out))}")
