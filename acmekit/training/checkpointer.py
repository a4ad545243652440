"""Restores a learner when a run begins, and saves its checkpoints and its best policy."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from acmekit import acme_compat, protocols
from acmekit.envs.running_statistics import Statistics
from acmekit.errors import RunError, UsageError
from acmekit.runs import Checkpoints, RunDirectory, serialisation
from acmekit.runs.options import RunOptions
from acmekit.runs.status import Progress
from acmekit.training.weights import PolicySnapshot
from acmekit.types import Nest

_log = logging.getLogger(__name__)


class DriverState(NamedTuple):
    """What a driver needs in order to resume, besides the policy and the run's progress."""

    learner: Nest
    """The learner's state, or None if it cannot be saved."""
    extras: dict[str, Any]
    """Anything else, as JSON values. A resumed driver finds them in `Checkpointer.resumed_from.progress`."""


class Checkpointer:
    """The checkpoints of one run."""

    def __init__(self, directory: RunDirectory, options: RunOptions) -> None:
        self.resumed_from = directory.checkpoints.latest(set_aside=True)
        """The checkpoint that this launch continues, if any. `restore` lets go of it, as it holds all the arrays."""
        self._directory = directory
        self._options = options
        self._checkpoints = Checkpoints(directory.checkpoints.folder, options.keep_checkpoints)
        self._best_score = -math.inf
        try:
            if best := directory.best.latest():
                self._best_score = _score(best.progress)
        except UsageError:
            _log.warning("the saved best policy is damaged, and the next evaluation will replace it")

    def restore(self, learner: protocols.Learner) -> Statistics:
        """Gives a new learner the run's saved state or, in a new run, the weights of the run that `init_from` names.

        Returns:
            The statistics of the environment's normalisers that go with those weights.
        """
        fresh_state = acme_compat.saved_state(learner)
        if fresh_state is None:
            _log.warning(f"{type(learner).__name__} has no save(), so this run can be evaluated but not resumed")
        serialisation.named_arrays(fresh_state)  # What cannot be saved is refused now, not at the first checkpoint.

        checkpoint, self.resumed_from = self.resumed_from, None
        if checkpoint:
            learner.restore(checkpoint.learner_state(fresh_state))
            steps, updates = Progress.at(checkpoint).counts()
            _log.info(f"resuming at step {steps:,}, after {updates:,} updates")
        elif self._options.init_from:
            source = RunDirectory(self._options.init_from)
            checkpoint = source.required_checkpoint()
            acme_compat.warm_start(learner, checkpoint.learner_state)
            _log.info(f"starting from the weights of {source}")
        return checkpoint.progress.get("normalisers", []) if checkpoint else []

    def save(
        self, progress: Progress, weights: PolicySnapshot, state: DriverState, is_scheduled: bool, opponents: list[Nest]
    ) -> None:
        """Writes a checkpoint. With `checkpoint_every`, only the scheduled ones count among `keep_checkpoints`."""
        if name := serialisation.first_leaf_with_nan({"learner": state.learner, "policy": weights.policy}):
            raise RunError(
                f"at learner step {progress.learner_steps:,}, {name} is NaN, so no checkpoint was saved.\n"
                "Lower --learning-rate, or scale the observations and rewards down."
            )
        values = progress.for_checkpoint() | state.extras | {"normalisers": weights.normalisers}
        is_interim = self._options.checkpoint_every > 0 and not is_scheduled
        self._checkpoints.save(values, weights.policy, state.learner, is_interim=is_interim, opponents=opponents)
        self._directory.checkpoint_mark.touch()

    def keep_if_best(self, weights: PolicySnapshot, **figure: float) -> None:
        """Saves these weights as the best, unless earlier ones had a higher `eval_return` or lower `held_out_error`."""
        if _score(figure) >= self._best_score:
            self._best_score = _score(figure)
            values = {**weights.taken_at._asdict(), **figure, "normalisers": weights.normalisers}
            self._directory.best.save(values, weights.policy)


def _score(figures: Mapping[str, float]) -> float:
    return figures["eval_return"] if "eval_return" in figures else -figures["held_out_error"]
