"""Terminal output: the exit status after a failed write, and progress when standard error is not a terminal."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from idkrun.cli import printing

# The real entry point, with extra commands that write to standard output in different ways.
PROGRAM_SOURCE = """
import contextlib, click
from idkrun.cli.main import cli, main

@cli.command()
def print_rows():
    click.echo("a row\\n" * 10_000, nl=False)

@cli.command()
def print_unflushed():
    print("x" * 200, end="")

@cli.command()
def suppress_write_error():
    with contextlib.suppress(OSError):
        click.echo("a row\\n" * 10_000)

@cli.command()
def report_violation():
    click.echo("x" * 200)
    click.get_current_context().exit(3)

main()
"""


def run_with_file_size_limit(argument, stdout_path, max_bytes, python_unbuffered="1"):
    """Run the program with standard output redirected to `stdout_path`, whose size is limited to `max_bytes`.

    Like a full disk, the limit causes a short write. `python_unbuffered` is the value of PYTHONUNBUFFERED.
    """
    with stdout_path.open("wb") as stdout_file:
        return subprocess.run(
            [sys.executable, "-B", "-c", PROGRAM_SOURCE, argument],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONUNBUFFERED": python_unbuffered},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
            stdout=stdout_file,
            stderr=subprocess.PIPE,
            text=True,
        )


@pytest.mark.parametrize("python_unbuffered", ["1", ""])
@pytest.mark.parametrize(
    "argument", ["print-rows", "print-unflushed", "suppress-write-error", "report-violation", "--help"]
)
def test_truncated_output_exits_1_with_one_line_error(tmp_path, argument, python_unbuffered):
    process = run_with_file_size_limit(argument, tmp_path / "stdout", 100, python_unbuffered)

    assert process.returncode == 1
    assert process.stderr == "Error: Standard output: File too large. Fix the cause and rerun the command.\n"


@pytest.mark.parametrize(
    ("argument", "expected_status", "expected_bytes"), [("print-rows", 0, 60_000), ("report-violation", 3, 201)]
)
def test_complete_output_preserves_exit_status(tmp_path, argument, expected_status, expected_bytes):
    stdout_path = tmp_path / "stdout"

    process = run_with_file_size_limit(argument, stdout_path, 100_000)

    assert process.returncode == expected_status
    assert process.stderr == ""
    assert stdout_path.stat().st_size == expected_bytes


@pytest.mark.parametrize(("min_interval_seconds", "expected_line_count"), [(0, 10), (1000, 1)])
def test_progress_bar_writes_one_line_per_decile_without_terminal(
    capsys, monkeypatch, min_interval_seconds, expected_line_count
):
    monkeypatch.setattr(printing, "_MIN_SECONDS_BETWEEN_PROGRESS_LINES", min_interval_seconds)

    with printing.make_progress_bar(5000, "work") as progress_bar:
        for step in range(5000):
            progress_bar.update()
            if step == 17:
                progress_bar.write("A log message.", file=sys.stderr)

    stderr = capsys.readouterr().err
    assert "\r" not in stderr
    assert stderr.count("work: ") == expected_line_count
    assert stderr.count("\n") == expected_line_count + 1
