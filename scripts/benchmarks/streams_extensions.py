"""Extensions of the streams paper: exploration cost, learning, deadlines, Ψ and containment. Nothing here is timed."""

from collections.abc import Iterator

from scripts.benchmarks.rows import BenchmarkRow, TableRow
from scripts.benchmarks.sweep_results import format_mean_over_seeds, format_saving, run_sweep, run_sweep_per_seed

LAMBDAS = [0.6, 0.9]


def run_benchmark() -> Iterator[BenchmarkRow]:
    """Yield a table for each extension."""
    yield from _evaluate_online_policies()
    yield from _evaluate_deadline()
    yield from _evaluate_dependence_models()
    yield from _evaluate_containment()


def _evaluate_online_policies() -> Iterator[TableRow]:
    """Yield each policy's response time and total execution time, relative to the time of `first`."""
    policies = ["opt", "learned", "no-explore"]
    runs = run_sweep_per_seed("sweep-online", lambdas=LAMBDAS, policies=["first", *policies])
    for policy in policies:
        cells = {"Policy": f"`{policy}`"}
        for metric, header in (("mean_time", "Response time"), ("busy_time", "Total execution time")):
            for value in LAMBDAS:
                percentages = [100 * run[metric, policy][value] / run["mean_time", "first"][value] for run in runs]
                cells[f"{header}, λ = {value}"] = format_mean_over_seeds(percentages, unit="%")
        yield TableRow("Time relative to `first` (`sweep-online.yaml`)", cells)


def _evaluate_deadline() -> Iterator[TableRow]:
    """Yield the saving under a deadline, with the paper's pool of classifiers and with an optimized one."""
    runs = run_sweep_per_seed("sweep-deadline", policies=["first", "opt", "opt-static"])
    for policy, pool in (("opt-static", "As in the paper"), ("opt", "Optimized for the dependence")):
        cells = {
            "Policy": f"`{policy}`",
            "Pool": pool,
            "Response time saved over `first`": format_saving(runs, policy, "first"),
        }
        yield TableRow("A deadline of 200, over λ (`sweep-deadline.yaml`)", cells)


def _evaluate_dependence_models() -> Iterator[TableRow]:
    """Yield the saving of each dependence model on Markov inputs, with known and with learned parameters."""
    runs = run_sweep_per_seed("sweep-markov")
    policies_by_model = {
        "One λ": ("opt-single", "learned-single"),
        "A λ for each classifier": ("opt-per-classifier", "learned-per-classifier"),
        "Ψ": ("opt", "learned-markov"),
        "Selected by AIC": (None, "learned"),
    }
    title = "Response time saved over `first` on a random Ψ, over the number of classifiers (`sweep-markov.yaml`)"
    for model, (known_policy, learned_policy) in policies_by_model.items():
        cells = {
            "Dependence model": model,
            "Known": format_saving(runs, known_policy, "first") if known_policy else "",
            "Learned": format_saving(runs, learned_policy, "first"),
        }
        yield TableRow(title, cells)


def _evaluate_containment() -> Iterator[TableRow]:
    """Yield the savings from contained classifiers (correlation 1) to independent ones (correlation 0)."""
    table = run_sweep("sweep-containment", correlations=[1, 0.6, 0]).set_index("policy")
    title = "Response time saved over `first` without containment, with 95% intervals (`sweep-containment`)"
    for (equivalence_probability, correlation), rows in table.groupby(["lambda", "correlation"], sort=False):
        cells = {
            "λ": f"{equivalence_probability:g}",
            "Correlation": f"{correlation:g}",
            "Uncontained": f"{rows['uncontained'].max():.0%}",
        }
        for policy in ("joint", "joint-routes", "opt"):
            cells[f"`{policy}`"] = f"{rows['saving'][policy]:z.1%} ± {100 * rows['saving_ci95'][policy]:.1f}"
        total_time_saving = 1 - rows["busy_time"]["opt"] / rows["mean_time"]["first"]
        cells["`opt`, total execution time"] = f"{total_time_saving:.0%}"
        yield TableRow(title, cells)
