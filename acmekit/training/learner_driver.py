"""Makes the learner, and steps it only on data that has arrived."""

import contextlib
from collections.abc import Sequence

import acme

from acmekit import acme_compat, protocols, replay
from acmekit.errors import RunError
from acmekit.runs import status
from acmekit.system.stopping import Stop
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.tracking.counters import Counters
from acmekit.training.tracking.phase_timer import PhaseTimer
from acmekit.training.weights import HeldVariables
from acmekit.types import Counts, Nest


class LearnerDriver(acme.VariableSource):
    """A learner with its datasets. It is also the variable source of an actor in the same process."""

    def __init__(
        self,
        agent: BoundBuilder,
        client: replay.ReplayClient,
        seed: int,
        logger_fn: protocols.LoggerFactory,
        counters: Counters,
        phases: PhaseTimer,
        stop: Stop,
    ) -> None:
        self._counters = counters
        self._phases = phases
        self._stop = stop
        self._dataset = agent.make_dataset(client)
        opened_before = list(client.datasets)
        self.learner = agent.make_learner(seed, self._dataset, logger_fn, client, counters.make_learner_counter())
        # The learner may have opened more datasets for itself, and it reads those in each step too.
        self._all_datasets = [self._dataset, *(each for each in client.datasets if each not in opened_before)]
        self.updates_per_step = agent.updates_per_element
        """The gradient updates in one `step`."""
        self.is_mid_update = False
        """Whether a step has begun and not ended, so that the learner's state must not be saved."""

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The learner's current weights for each name."""
        return self.learner.original.get_variables(names)

    def counts(self) -> Counts:
        """The run's steps and updates."""
        return self._counters.counts()

    def current_weights(self) -> HeldVariables:
        """The policy's weights, with the counts of this moment."""
        return HeldVariables(self.learner.policy(), self.counts(), self._counters.normalisers())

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
        self.is_mid_update = True
        self._counters.update_learner_counter()
        before = self.learner.updates
        with self._stop.protected():
            try:
                self.learner.original.step()
            except StopIteration:
                raise RunError("the dataset ended.\nmake_dataset_iterator must return an endless iterator.") from None
            after = self.learner.updates
            if before is not None and after is not None:
                self.updates_per_step = after - before
            self._counters.learner_steps += self.updates_per_step
            self.is_mid_update = False

    def close(self) -> None:
        """Stops reading the dataset."""
        self._dataset.close()
