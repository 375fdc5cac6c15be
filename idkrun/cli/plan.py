"""The `idkrun plan` command."""

import json
from pathlib import Path

import click

from idkrun.cli import options
from idkrun.cli.printing import print_table, print_text
lazy from idkrun.storage import check_output_path
lazy from idkrun.streams.planning.from_outcomes import OutcomesPlan, plan_from_outcomes
lazy from idkrun.streams.planning.from_rates import RatesPlan, plan_from_rates
lazy from idkrun.streams.planning.summary import PlanSummary

_CASCADE_COLUMNS = ["cascade", "expected time", "worst case"]


@click.command(
    epilog="\b\nTry: idkrun plan outcomes.csv --cost-file costs.csv --out policy.json"
    "\n     idkrun plan classifiers.csv --lambda 0.75"
)
@click.argument("file", type=options.EXISTING_PATH)
@click.option("--cost-file", type=options.EXISTING_PATH, help="For outcomes: a file with the columns name and cost.")
@click.option("--independent", is_flag=True, help="Assume independent inputs, and use the static cascade for all.")
@click.option(
    "--lambda",
    "single_lambda",
    type=float,
    metavar="L",
    help="For success rates: the probability that an input is equivalent to the previous input.",
)
@click.option(
    "--transitions",
    type=options.EXISTING_PATH,
    help="For success rates: a transition matrix, with a named row for each previous boundary and a named column for "
    "each next boundary.",
)
@click.option("--deadline", type=float, help="The maximum execution time of any input, exploration included.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@click.option("--out", type=click.Path(path_type=Path), help="Save the policy to this file, for StreamCascade.load.")
@options.force_option
def plan(
    file: Path,
    cost_file: Path | None,
    independent: bool,
    single_lambda: float | None,
    transitions: Path | None,
    deadline: float | None,
    as_json: bool,
    out: Path | None,
    force: bool,
) -> None:
    """Plan cascades for your own IDK classifiers.

    With --cost-file, FILE contains outcomes: a row for each input, with 1 or 0 in NAME_success (or NAME_correct) for
    whether each classifier returned a class and not IDK, and optionally a count. The cascade is optimal for those
    inputs.

    Otherwise FILE contains success rates, in the columns name, cost, success, and optionally lambda. Containment is
    then assumed: each classifier succeeds wherever one with a lower rate does. One classifier must have success 1.
    The boundary of an input is the weakest classifier that succeeds on it.
    """
    if out:
        check_output_path(out, force)
    fitted_plan = _build_plan(file, cost_file, independent, single_lambda, transitions, deadline)
    if out:
        fitted_plan.build_policy().save(out, indent=2)
    summary = fitted_plan.build_summary()
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    elif summary["assumes_containment"]:
        _print_rates_summary(summary)
    else:
        _print_outcomes_summary(summary)
    if out:
        click.echo(f"Saved {out}. Run it with idkrun.StreamCascade.load.", err=True)


def _build_plan(
    path: Path,
    cost_path: Path | None,
    is_independent: bool,
    single_lambda: float | None,
    transitions_path: Path | None,
    deadline: float | None,
) -> OutcomesPlan | RatesPlan:
    """Validate the dependence options, and plan from outcomes if there is a `cost_path`, or else from success rates."""
    is_given_by_flag = {
        "--lambda": single_lambda is not None,
        "--transitions": transitions_path is not None,
        "--independent": is_independent,
    }
    given_flags = [flag for flag, is_given in is_given_by_flag.items() if is_given]
    if len(given_flags) > 1:
        raise click.UsageError(f"Pass {given_flags[0]} or {given_flags[1]}, not both.")
    if cost_path is None:
        return plan_from_rates(path, 0.0 if is_independent else single_lambda, transitions_path, deadline)
    if given_flags and not is_independent:
        raise click.UsageError(
            f"{given_flags[0]} applies only to success rates. With --cost-file, the dependence is estimated from the "
            f"order of the rows. Remove {given_flags[0]}."
        )
    return plan_from_outcomes(path, cost_path, deadline, is_independent)


def _format_cascade_cells(cascade: PlanSummary) -> list[str]:
    """Return the cells of `_CASCADE_COLUMNS` for the summary of one `cascade`."""
    return [", ".join(cascade["cascade"]), f"{cascade['expected_time']:.6g}", f"{cascade['worst_case']:.6g}"]


def _format_saving(summary: PlanSummary) -> str:
    """Return a clause that compares the plan's mean response time with that of the static cascade."""
    return (
        f"the mean response time is {summary['expected_time']:.6g}, against {summary['static_time']:.6g} for the "
        f"static cascade: a saving of {summary['saving']:.1%}."
    )


def _print_unused_classifiers(summary: PlanSummary) -> None:
    unused_names = [name for name in summary["after"] if name not in summary["pool"]]
    if unused_names:
        print_text(f"Unused classifiers (redundant, or excluded by --deadline): {', '.join(unused_names)}.")


def _print_rates_summary(summary: PlanSummary) -> None:
    """Print the static cascade and the cascade after each boundary, from the `summary` of a `RatesPlan`."""
    rows = [["static", *_format_cascade_cells(summary["static"])]]
    rows += [[f"after {name}", *_format_cascade_cells(summary["after"][name])] for name in summary["pool"]]
    print_table(["when", *_CASCADE_COLUMNS], rows)
    print_text(
        f"\nIn the long run, {_format_saving(summary)}\n"
        f"The mean total execution time, including exploration for the boundary, is {summary['busy_time']:.6g}."
    )
    _print_unused_classifiers(summary)
    print_text(
        "This plan assumes containment: each classifier succeeds wherever one with a lower success rate does. "
        "To plan without that assumption, pass the outcomes on each input, with --cost-file."
    )


def _print_outcomes_summary(summary: PlanSummary) -> None:
    """Print the static cascade, the effect of assuming containment, and the controller of an `OutcomesPlan`."""
    static_cascade = summary["static"]
    contained_cascade = summary["contained"]
    rows = [["static", *_format_cascade_cells(static_cascade)]]
    if contained_cascade:
        rows.append(["assuming containment", *_format_cascade_cells(contained_cascade)])
    print_table([f"on {summary['inputs']:,.10g} inputs", *_CASCADE_COLUMNS], rows)
    if contained_cascade:
        _print_containment_overhead(static_cascade, contained_cascade)
    if len(summary["routes"]) > 1:
        _print_controller(summary)
    print_text(summary["verdict"])
    _print_unused_classifiers(summary)


def _print_containment_overhead(static_cascade: PlanSummary, contained_cascade: PlanSummary) -> None:
    """Print how much slower `contained_cascade` is than `static_cascade`, and the time that containment predicts."""
    static_time = static_cascade["expected_time"]
    contained_time = contained_cascade["expected_time"]
    # A relative increase is undefined if the static cascade takes no time.
    increase = f"{contained_time / static_time - 1:z.1%}" if static_time else f"{contained_time:.6g}"
    print_text(
        f"\nAssuming containment would increase the mean response time by {increase}. "
        f"The success rates alone predict {contained_cascade['claimed_time']:.6g} for that cascade."
    )


def _print_controller(summary: PlanSummary) -> None:
    """Print the nodes of the finite-state controller, and its saving on the held-out rows."""
    rows = []
    for node_index, node in enumerate(summary["routes"]):
        edges = ", ".join(f"{name}: {next_node}" for name, next_node in node["then"].items() if next_node != 0)
        rows.append([node_index, *_format_cascade_cells(node), edges])
    click.echo()
    print_table(["node", *_CASCADE_COLUMNS, "next node, if not 0"], rows)
    print_text(f"\nOn the held-out last third of the rows, {_format_saving(summary)}")
