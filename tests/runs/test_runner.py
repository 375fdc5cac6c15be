"""Tests of a run's output directory: its content, its identity, resuming, `--force` and failed writes."""

import errno
import json
import stat
from pathlib import Path

import pytest

from idkrun.errors import InputError, RunError
from idkrun.runs import provenance, report
from idkrun.runs.execution import ExecutionOptions
from idkrun.runs.output_directory import open_output_directory, open_saved_run
from idkrun.runs.runner import execute_experiment
from tests.runs.stub_experiment import StubExperiment


@pytest.fixture(autouse=True)
def no_default_config(monkeypatch):
    """The report compares the settings with the bundled defaults, which `StubExperiment` does not have."""
    monkeypatch.setattr(report, "list_assignments", lambda settings: [])


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "run"


def run_experiment(experiment, output_path, force=False, job_count=1):
    return execute_experiment(experiment, output_path, ExecutionOptions(job_count), force, report_progress=None)


def read_files(directory):
    """Return the content of each file below `directory` by path, without the lock file."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "lock" not in path.name}


def count_saved_tasks(output_path):
    return len(list(output_path.rglob("*.npz")))


def test_run_writes_results_and_provenance(tmp_path, output_path):
    (tmp_path / "data.csv").write_text("abc")
    run_experiment(StubExperiment(tmp_path, data=tmp_path / "data.csv"), output_path)
    record = json.loads((output_path / "run.json").read_text())
    assert record["files"] == ["config.yaml", "figure-0.pdf", "figure-0.png", "report.html", "results.csv"]
    assert all((output_path / name).stat().st_size for name in record["files"])
    assert record["finished"]
    assert record["format_version"] == 1
    assert record["data_hashes"]["data.csv"].startswith("ba7816bf")  # The SHA-256 standard's test vector for "abc".


def test_default_output_directory_depends_on_settings_data_and_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data_path = tmp_path / "data.csv"

    def run_in_default_directory(seed=0):
        return run_experiment(StubExperiment(tmp_path, task_count=1, data=data_path, seed=seed), None).folder

    data_path.write_text("one")
    original_path = run_in_default_directory()
    assert run_in_default_directory() == original_path
    changed_seed_path = run_in_default_directory(seed=1)
    data_path.write_text("two")
    changed_data_path = run_in_default_directory()
    monkeypatch.setattr(provenance, "compute_code_hash", lambda: "edited")
    changed_code_path = run_in_default_directory()
    assert len({original_path, changed_seed_path, changed_data_path, changed_code_path}) == 4
    assert StubExperiment(tmp_path).read_finished_task_indices() == [0] * 4


def test_failed_run_resumes_without_repeating_finished_tasks(tmp_path, output_path):
    experiment = StubExperiment(tmp_path, task_count=4)
    (tmp_path / "fail-3").touch()
    with pytest.raises(RunError, match=r"Task \(3,\) failed: ZeroDivisionError"):
        run_experiment(experiment, output_path)
    (tmp_path / "fail-3").unlink()
    run_experiment(experiment, output_path)
    assert experiment.read_finished_task_indices() == [0, 1, 2, 3]
    run_experiment(experiment, tmp_path / "uninterrupted")
    assert (output_path / "results.csv").read_bytes() == (tmp_path / "uninterrupted" / "results.csv").read_bytes()


def test_task_failure_does_not_wait_for_other_tasks(tmp_path, output_path):
    (tmp_path / "block-0").touch()
    (tmp_path / "fail-1").touch()
    with pytest.raises(RunError, match="injected failure"):
        run_experiment(StubExperiment(tmp_path), output_path, job_count=2)


def test_corrupt_task_result_is_recomputed(tmp_path, output_path):
    experiment = StubExperiment(tmp_path, task_count=3)
    expected = run_experiment(experiment, output_path).tables["results.csv"]
    task_file = next(output_path.rglob("*.npz"))
    task_file.write_bytes(task_file.read_bytes()[:50])
    assert run_experiment(experiment, output_path).tables["results.csv"].equals(expected)
    assert len(experiment.read_finished_task_indices()) == 4


def test_repeated_run_recomputes_timed_tasks(tmp_path, output_path, monkeypatch):
    monkeypatch.setattr(StubExperiment, "measures_time", True)
    experiment = StubExperiment(tmp_path, task_count=2)
    run_experiment(experiment, output_path)
    run_experiment(experiment, output_path)
    assert experiment.read_finished_task_indices() == [0, 0, 1, 1]


def test_different_run_is_replaced_only_with_force_and_user_files_are_kept(tmp_path, output_path):
    run_experiment(StubExperiment(tmp_path), output_path)
    (output_path / "notes.txt").write_text("user content")
    original_results = (output_path / "results.csv").read_bytes()

    with pytest.raises(InputError, match=r"another run .*different settings.*--force"):
        run_experiment(StubExperiment(tmp_path, seed=1), output_path)
    assert (output_path / "results.csv").read_bytes() == original_results

    run_experiment(StubExperiment(tmp_path, seed=1), output_path, force=True)
    assert (output_path / "results.csv").read_bytes() != original_results
    assert (output_path / "notes.txt").read_text() == "user content"


@pytest.mark.parametrize("rejecting_method", ["run_task", "combine_results"])
def test_input_error_leaves_output_directory_unchanged(tmp_path, output_path, rejecting_method):
    invalid_experiment = StubExperiment(tmp_path, rejecting_method=rejecting_method)
    with pytest.raises(InputError, match="injected input error"):
        run_experiment(invalid_experiment, output_path)
    assert read_files(output_path) == {}

    run_experiment(StubExperiment(tmp_path), output_path)
    original_files = read_files(output_path)
    with pytest.raises(InputError, match="injected input error"):
        run_experiment(invalid_experiment, output_path, force=True)
    assert read_files(output_path) == original_files


def test_failed_forced_run_keeps_previous_run_and_resumes(tmp_path, output_path):
    run_experiment(StubExperiment(tmp_path, task_count=2), output_path)
    original_files = read_files(output_path)
    experiment = StubExperiment(tmp_path, task_count=4, seed=1)
    experiment.log_path.unlink()

    (tmp_path / "fail-3").touch()
    with pytest.raises(RunError):
        run_experiment(experiment, output_path, force=True)
    assert read_files(output_path).items() >= original_files.items()

    (tmp_path / "fail-3").unlink()
    run_experiment(experiment, output_path, force=True)
    assert experiment.read_finished_task_indices() == [0, 1, 2, 3]
    assert count_saved_tasks(output_path) == 4
    assert "seed: 1" in (output_path / "config.yaml").read_text()


def test_forced_run_keeps_modes_and_symlinks_and_removes_stale_files(tmp_path, output_path):
    class ExtraFilesExperiment(StubExperiment):
        def combine_results(self, results):
            return super().combine_results(results) | {"policy.json": "{}", "stale.png": ""}

    run_experiment(ExtraFilesExperiment(tmp_path), output_path)
    (output_path / "report.html").chmod(0o600)
    symlink_target = (output_path / "results.csv").rename(tmp_path / "target.csv")
    (output_path / "results.csv").symlink_to(symlink_target)

    run_experiment(StubExperiment(tmp_path, task_count=2), output_path, force=True)
    assert stat.S_IMODE((output_path / "report.html").stat().st_mode) == 0o600
    assert len(symlink_target.read_text().splitlines()) == 3
    assert not (output_path / "policy.json").exists()
    assert not (output_path / "stale.png").exists()


def test_open_saved_run_rejects_symlink_to_outside_path(tmp_path, output_path):
    run_experiment(StubExperiment(tmp_path), output_path)
    (output_path / "figure-0.png").unlink()
    (output_path / "figure-0.png").symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="outside the output directory"), open_saved_run(output_path):
        pass


@pytest.mark.parametrize("file_name", ["results.csv", "run.json"])
def test_directory_with_user_files_is_rejected_and_unchanged(tmp_path, output_path, file_name):
    output_path.mkdir()
    (output_path / file_name).write_text("user content")
    with pytest.raises(InputError, match="--force"):
        run_experiment(StubExperiment(tmp_path), output_path)
    assert {path.name: path.read_text() for path in output_path.iterdir()} == {file_name: "user content"}


def test_forced_run_ignores_recorded_files_outside_output_directory(tmp_path, output_path):
    run_experiment(StubExperiment(tmp_path), output_path)
    (tmp_path / "outside").touch()
    record = json.loads((output_path / "run.json").read_text())
    (output_path / "run.json").write_text(json.dumps(record | {"files": ["../outside"]}))
    run_experiment(StubExperiment(tmp_path, seed=1), output_path, force=True)
    assert (tmp_path / "outside").exists()


def test_locked_output_directory_is_rejected(tmp_path, output_path):
    experiment = StubExperiment(tmp_path)
    with (
        open_output_directory(output_path, provenance.create_run_record(experiment), force=False),
        pytest.raises(InputError, match="Another run is writing"),
    ):
        run_experiment(experiment, output_path, force=True)


def test_drawing_failure_keeps_results(tmp_path, output_path, monkeypatch):
    monkeypatch.setattr(StubExperiment, "draw_figures", None)
    with pytest.raises(RunError, match="idkrun plot"):
        run_experiment(StubExperiment(tmp_path), output_path)
    assert len((output_path / "results.csv").read_text().splitlines()) == 7


@pytest.mark.parametrize("successful_write_count", range(10))
def test_full_disk_leaves_only_complete_files_and_run_resumes(
    tmp_path, output_path, monkeypatch, successful_write_count
):
    experiment = StubExperiment(tmp_path, task_count=2)
    original_replace = Path.replace
    complete_contents = []

    def replace_until_disk_is_full(temporary_path, path):
        if len(complete_contents) == successful_write_count:
            temporary_path.write_bytes(b"truncated")
            raise OSError(errno.ENOSPC, "No space left on device")
        complete_contents.append(temporary_path.read_bytes())
        return original_replace(temporary_path, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", replace_until_disk_is_full)
        run_experiment(experiment, output_path)
    contents = {path.read_bytes() for path in output_path.rglob("*") if path.is_file()}
    assert contents <= {b"", *complete_contents}  # The lock file is empty.

    pending_count = 2 - count_saved_tasks(output_path)
    previous_execution_count = len(experiment.read_finished_task_indices())
    run_experiment(experiment, output_path)
    assert len(experiment.read_finished_task_indices()) == previous_execution_count + pending_count


def test_user_text_is_escaped_in_report_figures_and_csv(tmp_path, output_path):
    column_name = r"=<script>alert(1)</script> $\nonsense{$"
    run_experiment(StubExperiment(tmp_path, column_name=column_name), output_path)
    report_html = (output_path / "report.html").read_text()
    assert "<script" not in report_html
    assert "&lt;script&gt;" in report_html
    assert (output_path / "results.csv").read_text().startswith("task,'=<script>")


def test_identity_of_partitioned_data_depends_on_names_and_contents(tmp_path):
    def compute_identity():
        return provenance.create_run_record(StubExperiment(tmp_path, data=tmp_path / "table")).identity

    partition_file = tmp_path / "table" / "day=1" / "0.parquet"
    partition_file.parent.mkdir(parents=True)
    partition_file.write_text("one")
    original_identity = compute_identity()
    assert compute_identity() == original_identity
    partition_file.write_text("two")
    edited_identity = compute_identity()
    partition_file.parent.rename(tmp_path / "table" / "day=2")
    renamed_identity = compute_identity()
    assert len({original_identity, edited_identity, renamed_identity}) == 3
