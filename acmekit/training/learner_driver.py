"""Makes the learner, and steps it only on data that has arrived."""

import contextlib
from collections.abc import Callable, Sequence

import acme

from acmekit import acme_compat, protocols, replay
from acmekit.actors.masks import explaining_masks
from acmekit.errors import RunError
from acmekit.replay.samples import rows_of
from acmekit.runs import status
from acmekit.system.stopping import Stop
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.overlap import OverlappedLearner
from acmekit.training.tracking.counters import Counters
from acmekit.training.tracking.phase_timer import PhaseTimer
from acmekit.training.weights import HeldVariables
from acmekit.types import Counts, Nest


class LearnerDriver(acme.VariableSource):
    """A learner with its datasets. It is also the variable source of an actor in the same process.

    The builder makes its dataset from `dataset_client`, and its learner with `client`.
    """

    def __init__(
        self,
        agent: BoundBuilder,
        client: replay.ReplayClient,
        dataset_client: replay.ReplayClient,
        seed: int,
        logger_fn: protocols.LoggerFactory,
        counters: Counters,
        phases: PhaseTimer,
        stop: Stop,
    ) -> None:
        self._spec = agent.spec
        self._counters = counters
        self._phases = phases
        self._stop = stop
        self._dataset = agent.make_dataset(dataset_client)
        opened_before = list(client.datasets)
        self._updates_per_element = agent.updates_per_element
        elements = map(self._within_budget, self._dataset) if counters.is_offline else self._dataset
        self.learner = agent.make_learner(seed, elements, logger_fn, client, counters.make_learner_counter())
        # The learner may have opened more datasets for itself, and it reads those in each step too.
        self._all_datasets = [self._dataset, *(each for each in client.datasets if each not in opened_before)]
        self.updates_per_step = agent.updates_per_element
        """The gradient updates in one `step`."""
        self.is_mid_update = False
        """Whether a step has begun and not ended, so that the learner's state must not be saved."""
        self._latest_updates = self.updates_per_step
        self._updates_before: int | None = None
        self._overlapped: OverlappedLearner | None = None

    def _within_budget(self, element: replay.ReplaySample) -> replay.ReplaySample:
        """An offline run's last element, without the batches for which it has no updates left."""
        batch_size = acme_compat.element_size(element) // self._updates_per_element
        if not batch_size or self._counters.left >= self._updates_per_element:
            return element
        return rows_of(element, slice(self._counters.left * batch_size))

    def overlap(self) -> None:
        """From now on, `step` leaves its computing to another thread, if the learner is or wraps the shared one."""
        learner = self.learner.original
        if shared := acme_compat.threaded_learner_in(learner):
            self._overlapped = OverlappedLearner(learner, shared, self._counters.learner_steps)

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The weights for each name. When steps overlap, the policy's are those from before the latest step."""
        if self._overlapped:
            return self._overlapped.get_variables(names)
        return self.learner.original.get_variables(names)

    def counts(self) -> Counts:
        """The run's steps, and the updates behind the weights that `get_variables` gives."""
        if self._overlapped:
            return Counts(self._counters.actor_steps, self._overlapped.updates_for_actors)
        return self._counters.counts()

    def current_weights(self) -> HeldVariables:
        """The policy's weights, with the counts of this moment."""
        return HeldVariables(self.learner.policy(), self._counters.counts(), self._counters.normalisers())

    def has_data(self, timeout: float = 0.0) -> bool:
        """Whether `step` would find its data waiting, after waiting up to `timeout` seconds for each dataset."""
        return all(dataset.ready(timeout) for dataset in self._all_datasets)

    def next_element_size(self) -> int:
        """The number of items that the next step takes, or 0 if the dataset does not say. It needs `has_data`."""
        try:
            return acme_compat.element_size(self._dataset.peek())
        except StopIteration:
            return 0

    def step(self) -> None:
        """Has the learner take one dataset element, and counts its updates."""
        for dataset in self._all_datasets:  # A broken dataset raises here, while the state can still be saved.
            with contextlib.suppress(StopIteration):
                dataset.peek()
        self._phases.enter(status.LEARNING)
        self.finish_step()
        self._updates_before = self.learner.updates
        self._counters.update_learner_counter()
        try:
            with explaining_masks(self._spec):
                self._step()
        except StopIteration:
            raise RunError("the dataset ended.\nmake_dataset_iterator must return an endless iterator.") from None

    def _step(self) -> None:
        if self._overlapped is None:
            self._counted(self.learner.original.step)
        else:
            with self._stop.protected():
                self.is_mid_update = True
                self._overlapped.begin_step(self._counters.learner_steps)
                self.is_mid_update = False
        self.updates_per_step = self._latest_updates  # Only here, as pacing must not notice when a step was finished.

    def _counted(self, step: Callable[[], None]) -> None:
        """Calls something that completes one of the learner's steps."""
        with self._stop.protected():
            self.is_mid_update = True
            step()
            updates = self.learner.updates
            if updates is not None and self._updates_before is not None:
                self._latest_updates = updates - self._updates_before
            self._counters.learner_steps += self._latest_updates
            self.is_mid_update = False

    def finish_step(self) -> None:
        """Waits for any step that is still being computed, and counts it. The actor's weights stay as they are."""
        if self._overlapped and self._overlapped.is_under_way:
            self._phases.enter(status.LEARNING)
            self._counted(self._overlapped.finish_step)

    def finish(self) -> None:
        """Completes the last step, priorities and all."""
        self.finish_step()
        if self._overlapped:
            self._overlapped.send_priorities()

    def close(self) -> None:
        """Stops reading the dataset."""
        self._dataset.close()
        if self._overlapped:
            self._overlapped.close()
