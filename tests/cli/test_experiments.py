"""End-to-end tests of the commands that run experiments."""

import html
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import idkrun
from idkrun.cli.experiments import make_experiment_command
from idkrun.cli.main import cli
from idkrun.runs.config_loading import BUNDLED_CONFIG_DIRECTORY

SWEEP_COMMAND = "sweep-lambda --scenarios 30 --inputs 1e2 --set lambdas=[0,0.6]"


def invoke_cli(arguments):
    """Run `idkrun` in this process with the shell-quoted `arguments`."""
    return CliRunner().invoke(cli, shlex.split(arguments), catch_exceptions=False)


def read_results_csv(output_directory):
    return Path(output_directory, "results.csv").read_bytes()


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_is_reproducible_from_saved_config_and_report_command():
    result = invoke_cli(f"{SWEEP_COMMAND} --seed 3")
    output_directory = Path(result.stdout.splitlines()[-1])
    assert output_directory.parent == Path("results")
    assert "100%" in result.stderr
    assert yaml.safe_load((output_directory / "config.yaml").read_text())["inputs"] == 100
    expected_results = read_results_csv(output_directory)

    assert invoke_cli(f"run {output_directory}/config.yaml --out from-config").exit_code == 0
    assert read_results_csv("from-config") == expected_results

    report = (output_directory / "report.html").read_text()
    report_command = html.unescape(re.search('id="command">idkrun (.*)</pre>', report)[1])
    assert invoke_cli(f"{report_command} --out from-report").exit_code == 0
    assert read_results_csv("from-report") == expected_results

    assert invoke_cli(f"{SWEEP_COMMAND} --seed 4 --out other-seed").exit_code == 0
    assert read_results_csv("other-seed") != expected_results


def test_plot_redraws_identical_figures_from_saved_tables_only():
    idkrun.load_dataset("heart").to_csv("heart.csv", index=False)
    invoke_cli("msrc --data heart.csv --label 14 --stage 1-4 --stage 5-13 --trials 2 --methods myopic --out run")
    figure_paths = [*Path("run").glob("*.png"), *Path("run").glob("*.pdf")]
    assert figure_paths
    original_figures = {path: path.read_bytes() for path in figure_paths}
    for path in [*figure_paths, Path("heart.csv")]:
        path.unlink()
    shutil.rmtree("run/.idkrun-cells")

    assert invoke_cli("plot run").exit_code == 0

    for path, original_content in original_figures.items():
        assert path.read_bytes() == original_content


def test_reproduce_part_results_match_standalone_runs():
    result = invoke_cli("reproduce --quick --set only=[streams-6,stages-7] --out combined")

    assert "8.8%" in result.stdout  # A published saving.
    for part_name in ("streams-6", "stages-7"):
        invoke_cli(f"run combined/{part_name}/config.yaml --out {part_name}")
        assert read_results_csv(f"combined/{part_name}") == read_results_csv(part_name)
    figure_count = len(list(Path("combined").rglob("*.png")))
    assert figure_count > 1
    assert Path("combined/report.html").read_text().count("<img") == figure_count
    assert invoke_cli("plot combined").exit_code == 0


@pytest.mark.parametrize("has_seed", [True, False])
def test_make_experiment_command_adds_seed_option_only_if_requested(has_seed):
    command = make_experiment_command("example", "An example.", "", has_seed=has_seed)

    assert ("--seed" in CliRunner().invoke(command, ["--help"]).stdout) == has_seed


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("sweep-lambda --scenarois 5", "--scenarios"),
        ("sweep-lambda --scenarios 0", "--scenarios: the setting 'scenarios' cannot be 0"),
        ("sweep-lambda --policies first,otp", "Did you mean 'opt'"),
        ("sweep-lambda --set scenarios", "KEY=VALUE"),
        ("sweep-lambda --config absent.yaml", "absent.yaml: No such file"),
        ("sweep-lambda --jobs 0", "jobs cannot be 0"),
        ("msrc --dataset pimma", "Did you mean 'pima'"),
        ("reproduce --set only=stream-6", "Did you mean 'streams-6'"),
        ("plot .", "run.json"),
    ],
)
def test_invalid_input_exits_2_and_writes_no_files(arguments, expected_message):
    result = invoke_cli(arguments)

    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert not list(Path().iterdir())


def test_cli_import_loads_no_numerical_library():
    code = "import sys, idkrun.cli.main; print(*{'numpy', 'pandas', 'pydantic', 'numba'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces `ulimit -d`.")
@pytest.mark.parametrize(
    "arguments",
    [
        "sweep-lambda --set scenarios=10000000000000",
        "sweep-lambda --set lambdas.step=1e-12",
        "sweep-lambda --set classifiers=[1,1e9]",
        "sweep-classifiers --scenarios 1e7 --inputs 1e9",
        "overhead --sizes 1e10",
        "msrc --trials 1e12",
    ],
)
def test_oversized_settings_exit_2_within_memory_limit(arguments):
    memory_limit_wrapper = ["bash", "-c", 'ulimit -d 1000000; exec "$@"', "-"]
    command = [*memory_limit_wrapper, sys.executable, "-m", "idkrun", *arguments.split()]

    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})

    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr


def test_command_runs_without_writable_cache_directory(tmp_path):
    # Permissions do not restrict root, so block each cache directory with a regular file of the same name.
    package_directory = tmp_path / "site" / "idkrun"
    shutil.copytree(Path(idkrun.__file__).parent, package_directory, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(BUNDLED_CONFIG_DIRECTORY, package_directory / "configs", dirs_exist_ok=True)
    for init_file in package_directory.rglob("__init__.py"):
        init_file.with_name("__pycache__").touch()
    home_path = tmp_path / "home"
    home_path.touch()
    environment = {"HOME": str(home_path), "PYTHONPATH": str(package_directory.parent), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-m", "idkrun", "overhead", "--sizes", "5", "--collections", "5", "--out", "run"]

    process = subprocess.run(command, capture_output=True, text=True, env=environment)

    assert process.returncode == 0, process.stderr
    assert "Compiling" in process.stderr
    assert Path("run/report.html").exists()
    assert not list(tmp_path.rglob("*.nbi"))  # numba's cache index files.
