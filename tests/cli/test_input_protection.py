"""Tests that no command's output replaces one of its inputs, even with --force."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import idkrun
from idkrun.cli.main import cli
from idkrun.errors import InputError
from idkrun.storage import use_input_protection, write_file_atomically
from tests.streams.synthetic_traces import make_trace_frame

SWEEP_CONFIG = "# A comment.\nexperiment: sweep-lambda\nscenarios: 2\nlambdas: [0.5]\n"
INPUT_NAMES = ["data.csv", "cost.csv", "model.json"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_visible_files():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


def check_rejected(arguments):
    """Check that `idkrun` rejects the string `arguments` with --force, and that it changes no file."""
    files = read_visible_files()
    result = CliRunner().invoke(cli, [*shlex.split(arguments), "--force"], catch_exceptions=False)
    assert result.exit_code == 2
    assert "which --force does not permit" in result.output
    assert read_visible_files() == files


@pytest.mark.parametrize(
    "arguments",
    [
        "train --data data.csv --label y --prices cost.csv --report .",
        "train --data data.csv --label y --stage x --out data.csv",
        "predict model.json data.csv --out model.json",
        "predict model.json data.csv --out symlink.csv",
        "predict model.json symlink.csv --out data.csv",
        "predict model.json data.csv --out hardlink.csv",
        "predict model.json parts --out parts/new.csv",
        "predict model.json parts --out cost.csv",
        "plan data.csv --cost-file cost.csv --out cost.csv",
        "trace --data data.csv --label y --out parts/../data.csv",
    ],
)
def test_command_rejects_output_that_is_input(arguments):
    for name in INPUT_NAMES:
        Path(name).write_text("content")
    Path("symlink.csv").symlink_to("data.csv")
    Path("hardlink.csv").hardlink_to("data.csv")
    Path("parts").mkdir()
    Path("parts/0.csv").symlink_to("../cost.csv")
    check_rejected(arguments)
    write_file_atomically("data.csv", "The protection ends with the command.")


def test_replay_rejects_output_that_is_cost_file():
    frame = make_trace_frame(200, class_count=2, stay_probability=0.5)
    frame.to_csv("trace.csv", index=False)
    names = [name.removesuffix("_prediction") for name in frame if name.endswith("_prediction")]
    Path("models.csv").write_text("name,cost\n" + "".join(f"{name},1\n" for name in names))
    check_rejected("replay trace.csv --cost-file models.csv --out .")


def test_run_function_rejects_output_that_is_trace():
    make_trace_frame(200, class_count=2, stay_probability=0.5).to_csv("results.csv", index=False)
    with pytest.raises(InputError, match=r"would replace the input file .*results\.csv"):
        idkrun.run("replay", trace="results.csv", out=".", force=True)
    assert [path.name for path in Path().iterdir()] == ["results.csv"]


def test_run_replaces_only_config_file_that_it_saved():
    Path("config.yaml").write_text(SWEEP_CONFIG)
    check_rejected("run config.yaml --out .")
    with pytest.raises(InputError, match=r"would replace the input file config\.yaml"):
        idkrun.run("sweep-lambda", config="config.yaml", out=".", force=True)
    idkrun.run("sweep-lambda", config="config.yaml", out="first")
    idkrun.run("sweep-lambda", config="first", out="first")


def test_forced_run_keeps_input_that_previous_run_wrote():
    Path("config.yaml").write_text(SWEEP_CONFIG)
    idkrun.run("sweep-lambda", config="config.yaml", out="run")
    make_trace_frame(200, class_count=2, stay_probability=0.5).to_csv("run/sweep-lambda.png", index=False)
    idkrun.run("replay", trace="run/sweep-lambda.png", out="run", force=True)
    assert Path("run/sweep-lambda.png").exists()
    assert not Path("run/sweep-lambda.pdf").exists()


def test_atomic_write_rejects_protected_file_but_not_device():
    Path("data.csv").write_text("content")
    with use_input_protection([Path("data.csv"), Path("/dev/null")]):
        write_file_atomically("/dev/null", "output")
        with pytest.raises(InputError, match="would replace the input file"):
            write_file_atomically("data.csv", "output")
