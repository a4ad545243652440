"""Puts a learner's state into checkpoints and takes it back."""

import logging
import math
from typing import Any

from acmekit.errors import RunError, UsageError
from acmekit.launch.experiment import Job
from acmekit.runs import Checkpoint, RunDirectory, packing
from acmekit.types import Counts, Nest

_log = logging.getLogger(__name__)


class Saver:
    """Restores the learner from `checkpoint`, or else from the run that `init_from` names."""

    def __init__(self, job: Job, learner: Any, client: Any, checkpoint: Checkpoint | None) -> None:
        self._job, self._learner, self._client = job, learner, client
        self._best = -math.inf
        fresh = self._state()
        if fresh is None:
            _log.warning(f"{type(learner).__name__} has no save(), so this run can be evaluated but not resumed")
        packing.pack(fresh)  # State that cannot be saved is refused now, not at the first checkpoint.
        if checkpoint:
            self._resume(checkpoint, fresh)
        elif job.options.init_from:
            self._warm_start(RunDirectory(job.options.init_from), fresh)
        try:
            best = job.directory.best.latest()
            self._best = best.progress["eval_return"] if best else -math.inf
        except UsageError:
            _log.warning("the saved best policy is damaged, and the next evaluation will replace it")

    def _state(self) -> Nest:
        try:
            return self._learner.save()
        except NotImplementedError:
            return None

    def _resume(self, checkpoint: Checkpoint, fresh: Nest) -> None:
        self._learner.restore(checkpoint.learner_state(fresh))
        progress = checkpoint.progress
        _log.info(f"resuming at step {progress['actor_steps']:,}, after {progress['learner_steps']:,} updates")
        engine = self._job.options.replay
        if self._job.directory.has_snapshot(engine):
            self._client.max_priorities.update(progress["max_priorities"])
        elif progress["actor_steps"] < self._job.experiment.max_num_actor_steps:
            _log.info(f"there is no {engine} snapshot (--save-replay), so the restored policy is refilling replay")

    def _warm_start(self, source: RunDirectory, fresh: Nest) -> None:
        checkpoint = source.required_checkpoint()
        if hasattr(self._learner, "warm_start"):
            self._learner.warm_start(checkpoint.learner_state)
        else:
            self._learner.restore(checkpoint.learner_state(fresh))
        _log.info(f"starting from the weights of {source}")

    def save(self, progress: dict[str, Any], policy: Nest, with_replay: bool) -> None:
        state = self._state()
        if name := packing.first_not_finite({"learner": state, "policy": policy}):
            raise RunError(
                f"at learner step {progress['learner_steps']:,}, {name} is NaN, so no checkpoint was saved.\n"
                "Lower --learning-rate, or scale the observations and rewards down."
            )
        progress = progress | {"max_priorities": self._client.max_priorities}
        self._job.directory.checkpoints.save(progress, policy, state)
        if with_replay and self._job.options.save_replay:
            self._job.directory.write("nodes/saving", {"replay": True}, durable=False)
            try:
                self._client.snapshot()
            finally:
                self._job.directory.remove("nodes/saving")

    def keep_if_best(self, score: float, policy: Nest, counts: Counts) -> None:
        if score >= self._best:
            self._best = score
            self._job.directory.best.save({**counts._asdict(), "eval_return": score}, policy)
