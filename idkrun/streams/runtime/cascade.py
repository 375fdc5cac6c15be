"""`StreamCascade`: runs a saved policy on the user's models, one input at a time, asynchronously, or in batches."""

import asyncio
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from idkrun import __version__
from idkrun.errors import InputError, suggest_choice
from idkrun.streams.output_validation import ModelCallable
from idkrun.streams.policy import BoundaryTable, Policy
from idkrun.streams.runtime.batches import Batch, create_batch
from idkrun.streams.runtime.deployment import Deployment
from idkrun.streams.runtime.executor import Answer, PolicyExecutor
from idkrun.streams.runtime.fitted_executor import FittedRuleExecutor
from idkrun.streams.runtime.idk_executor import BoundaryTableExecutor
from idkrun.streams.runtime.logging_executor import LoggingExecutor
from idkrun.streams.runtime.online_learner import OnlineLearner, validate_costs
from idkrun.streams.runtime.serving_log import DEFAULT_SAMPLE_RATE, ServingLog
from idkrun.streams.runtime.usage import Usage, UsageTracker

type PolicySource = str | os.PathLike[str] | Policy


class StreamCascade:
    """A policy bound to its models. It is thread-safe, and uses constant memory per stream.

    Calls to a stateless policy run concurrently, and calls to a stateful one are serialized.

    A model fails if it raises an exception or returns an invalid output. Another model then runs instead, and
    `Answer.failures` lists the failure. If every model fails, `Answer.label` is None, never an earlier input's label.
    """

    def __init__(
        self,
        policy: PolicySource,
        models: Mapping[str, ModelCallable],
        batched: bool = False,
        log: ServingLog | None = None,
    ) -> None:
        self._is_batched = batched
        self._log = log
        self._learner = log if isinstance(log, OnlineLearner) else None
        self._tracker = UsageTracker()
        self._deployment = self._create_deployment(policy, models)
        self._models = dict(models)

    @staticmethod
    def load(
        path: PolicySource,
        models: Mapping[str, ModelCallable],
        *,
        batched: bool = False,
        log_path: str | os.PathLike[str] | None = None,
        sample_rate: float = DEFAULT_SAMPLE_RATE,
    ) -> StreamCascade:
        """Bind a policy to its models.

        Args:
            path: The path of a policy.json file, or a policy from `fit_policy`.
            models: A callable for each model that the policy names. For a policy from `idkrun replay`, it returns
                (label, confidence). For one from `idkrun plan`, it returns a label, or None for "I don't know".
            batched: Whether the models take a list of inputs. They then return (labels, confidences), or the labels.
            log_path: A JSON Lines file to which each input's model outputs are appended, for `check` and `replay`.
            sample_rate: With `log_path`, the fraction of inputs that is drawn at random to run every model.
        """
        return StreamCascade(path, models, batched, None if log_path is None else ServingLog(log_path, sample_rate))

    @staticmethod
    def start_online(
        models: Mapping[str, ModelCallable],
        costs: Mapping[str, float],
        *,
        batched: bool = False,
        log_path: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> StreamCascade:
        """Start with the reference model alone, and learn a stateless policy from audits while serving.

        `max_drop` limits the rate at which the answers differ from the reference's. The call that reaches a scheduled
        input count refits the policy before it returns, while other threads continue to serve.

        Args:
            models, batched, log_path: As for `load`.
            costs: The mean cost of one call of each model, by name.
            **settings: max_drop, min_recall, confidence, reference and independent, as for `fit_policy`. The default
                reference is the most expensive model.
        """
        if not isinstance(models, Mapping) or not models:
            raise InputError("models must be a dict of callables by name, such as {'small': function}.")
        _validate_models(models, list(models), "start_online")
        learner = OnlineLearner(validate_costs(costs, list(models)), settings, log_path)
        return StreamCascade(learner.reference_policy, models, batched, learner)

    @property
    def policy(self) -> Policy:
        """The policy that classifies new inputs."""
        return self._deployment.executor.policy

    def classify(self, x: Any, *, input_id: Any = None) -> Answer:
        """Return the prediction for the next input `x`, running only the models that the policy selects.

        `input_id` identifies the input in the serving log, so that its label can be joined later.
        """
        if self._learner is not None and self._count_new_inputs(1)[1]:
            self._refit_policy()
        return self._deployment.classify(x, input_id)

    async def classify_async(self, x: Any, *, timeout: float | None = None, input_id: Any = None) -> Answer:
        """Return the prediction for `x` without blocking the event loop. A plain function runs on a thread.

        A model that exceeds `timeout` seconds fails. Calls to a stateful policy are serialized in call order.
        """
        (answer,) = await self._classify_batch_async(Batch([x], [None], [input_id]), timeout, is_explorable=True)
        return answer

    def classify_batch(
        self,
        inputs: Iterable[Any],
        streams: Iterable[Hashable] | None = None,
        *,
        input_ids: Iterable[Any] | None = None,
    ) -> list[Answer]:
        """Return the prediction of `classify` for each of `inputs`. Each model receives only the inputs that need it.

        `inputs` may be a DataFrame, whose rows are the inputs. `streams` names the stream of each input, and every
        stream keeps its state between calls. A stateful policy can batch only inputs of different streams.
        """
        answers = []
        for part, is_refit_due in self._split_at_refits(create_batch(inputs, streams, input_ids)):
            if is_refit_due:
                self._refit_policy()
            answers += self._deployment.classify_batch(part)
        return answers

    async def classify_batch_async(
        self,
        inputs: Iterable[Any],
        streams: Iterable[Hashable] | None = None,
        *,
        timeout: float | None = None,
        input_ids: Iterable[Any] | None = None,
    ) -> list[Answer]:
        """Return what `classify_batch` does, calling the models as `classify_async` does.

        The calls of an unbatched model run concurrently. `timeout` applies to each call.
        """
        return await self._classify_batch_async(create_batch(inputs, streams, input_ids), timeout, is_explorable=False)

    def replace_policy(self, policy: PolicySource, models: Mapping[str, ModelCallable] | None = None) -> None:
        """Classify all later inputs with `policy`. Calls in progress finish under the previous one.

        Every stream starts a new sequence, and the drift monitor restarts. The `usage` counters and the log continue.
        `models` replaces the callables too. If an InputError is raised, nothing has changed.
        """
        models = self._models if models is None else models
        deployment = self._create_deployment(policy, models)
        with self._tracker.lock:
            self._deployment.executor.is_replaced = True
            self._deployment = deployment
            self._models = dict(models)
            deployment.executor.report_alarms()

    def reset(self, stream: Hashable = None) -> None:
        """Start a new sequence in the named `stream`, or by default in all streams. The `usage` counters continue."""
        self._deployment.reset(stream)

    def explore(self) -> tuple[str, ...]:
        """Find the boundary of the last input, and return the names of the models that ran for that.

        Only a policy from `idkrun plan` explores.
        """
        return self._deployment.explore()

    def usage(self, restart: bool = False) -> Usage:
        """Return the mean cost, the call rate of each model, and the alarms. `restart` then resets the counters."""
        with self._tracker.lock:
            executor = self._deployment.executor
            executor.report_alarms()
            usage = self._tracker.compute_usage(executor.get_expected_cost())
            if restart:
                self._tracker.reset_counters()
        return usage

    def __getstate__(self) -> tuple[str, dict[str, Any]]:
        return __version__, vars(self)

    def __setstate__(self, state: tuple[str, dict[str, Any]]) -> None:
        version, attributes = state
        if version != __version__:  # The record layouts can differ, and the kernels do not check them.
            raise InputError(
                f"This StreamCascade was pickled by idkrun {version}, and this is {__version__}. "
                "Load its policy.json instead."
            )
        vars(self).update(attributes)

    async def _classify_batch_async(self, batch: Batch, timeout: float | None, is_explorable: bool) -> list[Answer]:
        answers = []
        for part, is_refit_due in self._split_at_refits(batch):
            if is_refit_due:
                await asyncio.to_thread(self._refit_policy)
            answers += await self._deployment.classify_batch_async(part, timeout, is_explorable)
        return answers

    def _split_at_refits(self, batch: Batch) -> Iterator[tuple[Batch, bool]]:
        """Yield the parts of `batch`, and whether a refit precedes each. Only `start_online` gives several parts."""
        if self._learner is None:
            yield batch, False
            return
        while batch.inputs:
            input_count, is_refit_due = self._count_new_inputs(len(batch.inputs))
            part, batch = batch.split_at(input_count)
            yield part, is_refit_due

    def _count_new_inputs(self, input_count: int) -> tuple[int, bool]:
        assert self._learner is not None
        with self._tracker.lock:
            return self._learner.count_new_inputs(input_count)

    def _refit_policy(self) -> None:
        assert self._learner is not None
        policy, sample_rate = self._learner.refit_policy()
        self.replace_policy(policy)
        self._learner.sample_rate = sample_rate

    def _create_deployment(self, source: PolicySource, models: Mapping[str, ModelCallable]) -> Deployment:
        """Bind the policy in `source` to `models`, or raise InputError."""
        policy = source if isinstance(source, Policy) else Policy.load(source)
        source_name = "The policy" if isinstance(source, Policy) else str(source)
        _validate_models(models, [model.name for model in policy.models], source_name)
        executor: PolicyExecutor
        if isinstance(policy.rule, BoundaryTable):
            if self._log is not None:
                raise InputError(f"{source_name} is from idkrun plan, and log_path needs a policy from idkrun replay.")
            executor = BoundaryTableExecutor(policy, policy.rule, self._tracker)
        elif self._log is None:
            executor = FittedRuleExecutor(policy, policy.rule, self._tracker)
        else:
            executor = LoggingExecutor(policy, policy.rule, self._tracker, self._log, models.keys())
        return Deployment(executor, models, self._is_batched)


def _validate_models(models: Mapping[str, ModelCallable], required_names: list[str], source_name: str) -> None:
    """Raise InputError unless `models` has a callable for each of `required_names`, which `source_name` lists."""
    if not isinstance(models, Mapping):
        raise InputError(
            f"models has the type {type(models).__name__}. "
            f"Pass a dict of callables by name, such as {{{required_names[0]!r}: function}}."
        )
    for name in required_names:
        if name not in models:
            suggestion = suggest_choice(name, models)
            raise InputError(f"{source_name} needs the model {name!r}, which is not in models. {suggestion}")
        if not callable(models[name]):
            raise InputError(f"models[{name!r}] is not callable. Pass a function of one input.")
