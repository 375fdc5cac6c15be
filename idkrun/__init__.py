"""Cost-aware classification: model cascades with risk control, and active feature acquisition.

The public names are imported lazily, so that `idkrun --help` and the serving runtime load only what they use.
"""

lazy from idkrun.cascades.synthesis import optimal_cascade
lazy from idkrun.datasets import dataset_path, load_dataset
lazy from idkrun.errors import InputError
lazy from idkrun.experiments import run
lazy from idkrun.stages.estimator import MultiStageClassifier
lazy from idkrun.streams.fitting.fit import fit_policy
lazy from idkrun.streams.output_validation import ModelOutput
lazy from idkrun.streams.runtime.cascade import StreamCascade
lazy from idkrun.streams.trace.recording import record_trace

__version__ = "0.3.0"

__all__ = [
    "InputError",
    "ModelOutput",
    "MultiStageClassifier",
    "StreamCascade",
    "dataset_path",
    "fit_policy",
    "load_dataset",
    "optimal_cascade",
    "record_trace",
    "run",
]
