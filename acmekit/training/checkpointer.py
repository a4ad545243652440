"""Puts a learner's state into checkpoints, and takes it back."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from acmekit import replay
from acmekit.acme_compat import AdaptedLearner
from acmekit.errors import RunError, UsageError
from acmekit.runs import Checkpoint, Checkpoints, RunDirectory, files, packing
from acmekit.runs.status import Progress
from acmekit.training import replay_snapshots
from acmekit.training.context import RunContext
from acmekit.training.recording import snapshot_notes
from acmekit.training.tracking.counters import Counters
from acmekit.training.weights import HeldVariables
from acmekit.types import Nest

_log = logging.getLogger(__name__)


def progress_of(checkpoint: Checkpoint | None) -> Progress:
    """How far a run was at a checkpoint. Without one, it is at its start."""
    return files.from_json(Progress, checkpoint.progress) if checkpoint else Progress()


class Checkpointer:
    """Keeps a run's latest checkpoints, its replay snapshot and its best policy."""

    def __init__(
        self,
        context: RunContext,
        learner: AdaptedLearner,
        client: replay.ReplayClient,
        table_names: Sequence[str],
        counters: Counters,
    ) -> None:
        self._context = context
        self._directory = context.directory
        self._options = context.options
        self._checkpoints = Checkpoints(context.directory.checkpoints.folder, context.options.keep_checkpoints)
        self._learner = learner
        self._client = client
        self._table_names = table_names
        self._counters = counters
        self._best_return = -math.inf

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Starts the learner from `checkpoint`, or else from the run that `init_from` names, or else as it is."""
        fresh_state = self._learner.save()
        if fresh_state is None:
            _log.warning(f"{self._learner.name} has no save(), so this run can be evaluated but not resumed")
        packing.pack(fresh_state)  # State that cannot be saved is refused now, not at the first checkpoint.
        if checkpoint:
            self._resume(checkpoint, fresh_state)
        elif self._options.init_from:
            source = RunDirectory(self._options.init_from)
            first = source.required_checkpoint()
            self._learner.warm_start(first.learner_state)
            self._counters.normalisers = progress_of(first).normalisers.copy
            _log.info(f"starting from the weights of {source}")
        try:
            if best := self._directory.best.latest():
                self._best_return = best.progress["eval_return"]
        except UsageError:
            _log.warning("the saved best policy is damaged, and the next evaluation will replace it")

    def _resume(self, checkpoint: Checkpoint, fresh_state: Nest) -> None:
        self._learner.original.restore(checkpoint.learner_state(fresh_state))
        progress = progress_of(checkpoint)
        _log.info(f"resuming at step {progress.actor_steps:,}, after {progress.learner_steps:,} updates")
        engine = self._options.replay
        tables = self._client.tables()
        if changes := snapshot_notes.changes(self._context, [tables[name] for name in self._table_names]):
            _log.warning(f"replay starts empty, as its snapshot's items were made with other settings: {changes}")
            self._empty_tables()
        elif self._directory.has_snapshot(engine):
            self._client.max_priorities.update(progress.max_priorities)
            self._warn_unless_saved_together(progress.actor_steps)
        elif replay_snapshots.needs_replay(self._context.experiment) and not self._counters.has_all_steps:
            _log.info(f"there is no {engine} snapshot, so the restored policy is refilling replay")

    def _empty_tables(self) -> None:
        """A server that was started by hand, before this learner changed the settings, has restored the old items."""
        tables = self._client.tables()
        for name in self._table_names:
            if tables[name].size:
                self._client.reset(name)

    def _warn_unless_saved_together(self, actor_steps: int) -> None:
        note = snapshot_notes.read(self._directory, self._options.replay)
        if note is None or note.actor_steps == actor_steps:
            return
        if note.actor_steps is None:
            age = "older than the checkpoint"
        else:
            comparison = "older" if note.actor_steps < actor_steps else "newer"
            age = f"from step {note.actor_steps:,}, {comparison} than the checkpoint at step {actor_steps:,}"
        _log.warning(
            f"the replay snapshot is {age}. To start with empty tables, delete {self._directory.path / 'replay'}."
        )

    def save(self, with_replay: bool, is_interim: bool, is_last: bool) -> None:
        """Writes a checkpoint and, if both `with_replay` and the run's options ask for one, a replay snapshot.

        One that `is_interim`, as a timed one is, does not displace those that `checkpoint_every` asks for.
        One that `is_last` ends this launch.
        """
        progress = self._counters.progress(self._client.max_priorities)
        policy = self._learner.policy()
        state = self._learner.save()
        if name := packing.first_not_finite({"learner": state, "policy": policy}):
            raise RunError(
                f"at learner step {progress.learner_steps:,}, {name} is NaN, so no checkpoint was saved.\n"
                "Lower --learning-rate, or scale the observations and rewards down."
            )
        is_interim = is_interim and self._options.checkpoint_every > 0
        self._checkpoints.save(dataclasses.asdict(progress), policy, state, is_interim=is_interim)
        self._directory.checkpoint_mark.touch()
        if with_replay:
            replay_snapshots.save(self._context, self._client, self._table_names, progress.actor_steps, is_last)

    def keep_if_best(self, weights: HeldVariables, eval_return: float) -> None:
        """Saves these weights as the best policy, unless earlier ones scored higher."""
        if eval_return >= self._best_return:
            self._best_return = eval_return
            progress = weights.taken_at._asdict() | {"eval_return": eval_return, "normalisers": weights.normalisers}
            self._directory.best.save(progress, weights.policy)
