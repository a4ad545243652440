"""The shell around every agent's update: it compiles, counts, checks, logs, saves and restores."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import acme
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import protocols, replay
from acmekit.errors import RunError, UsageError
from acmekit.learners.update import PER_LOSS_METRICS, Losses, Part, State, initial_state, loss_groups, update
from acmekit.types import Batch, Nest


@jax.jit
def _owned(nest: Nest) -> Nest:
    """Copies that XLA allocated. Donating a buffer that borrows NumPy's memory can corrupt the heap."""
    return jax.tree.map(jnp.copy, nest)


class Learner(acme.Learner):
    """The learner that every agent shares: it trains named parts on their losses.

    Args:
        random_key: The source of the keys that the losses are given.
        parts: The weights to hold, by name.
        losses: One loss for all parts, or losses by the part or parts that each trains.
        dataset: Endless samples, each of one or more batches on one flat axis.
        batch_size: The items in each gradient update.
        update_priorities: Called with the items' keys and priorities when a loss returns priorities.
        logger: Given the mean of each metric after every step.
        counter: Counts the gradient updates, as `steps`.
    """

    def __init__(
        self,
        random_key: jax.Array,
        parts: Mapping[str, Part],
        losses: Losses,
        dataset: Iterator[replay.ReplaySample],
        batch_size: int,
        *,
        update_priorities: Callable[[np.ndarray, np.ndarray], None] | None = None,
        logger: protocols.Logger | None = None,
        counter: protocols.Counter | None = None,
    ) -> None:
        self.updates = 0
        """Gradient updates so far."""
        self.longest_period = max((part.period for part in parts.values()), default=1)
        """The updates within which every part is trained."""
        self._dataset = dataset
        self._batch_size = batch_size
        self._update_priorities = update_priorities
        self._logger = logger
        self._counter = counter
        self._acting = [name for name, part in parts.items() if part.acts]
        self._update = functools.partial(update, parts, loss_groups(parts, losses))
        self._metric_names: list[str] = []
        self._compiled = jax.jit(self._learn, donate_argnums=0)
        self._set_state(initial_state(parts, random_key))

    def _set_state(self, state: State) -> None:
        # Through NumPy, which drops weak types that would make the second step compile again.
        self._state, self._policy = _owned(jax.tree.map(np.array, (state, self._policy_of(state))))

    def _policy_of(self, state: State) -> Nest:
        held = state.parameters.online | state.parameters.statistics
        return {name: held[name] for name in self._acting}

    def _learn(self, state: State, batch: Batch) -> tuple[State, Nest, jax.Array, jax.Array | None]:
        """The new state, the actors' weights, the metrics as `[update, metric]`, and any priorities."""
        count = self._updates_in(len(batch.probability))
        if count == 1:
            state, (metrics, priorities) = self._update(state, batch)
        else:
            batches = jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), batch)
            state, (metrics, priorities) = jax.lax.scan(self._update, state, batches)
        self._metric_names = sorted(metrics, key=lambda name: not name.endswith("loss"))
        values = jnp.stack([metrics[name].reshape(count) for name in self._metric_names], axis=1)
        # The actors' copy, which outlives the donation of the state.
        policy = jax.tree.map(jnp.copy, self._policy_of(state))
        if priorities is not None:
            priorities = priorities.reshape(-1)
        return state, policy, values, priorities

    def _updates_in(self, items: int) -> int:
        if items > self._batch_size and items % self._batch_size:
            raise UsageError(
                f"a dataset element holds {items:,} items, which is no multiple of batch_size ({self._batch_size:,})."
                "\nMake make_dataset_iterator yield batch_size × num_sgd_steps_per_step items at a time."
            )
        return max(1, items // self._batch_size)

    def step(self) -> None:
        """Takes one dataset element and makes an update for every `batch_size` items, in one compiled call."""
        sample = next(self._dataset)
        data, keys, probability = jax.tree.map(np.asarray, (sample.data, sample.info.key, sample.info.probability))
        batch = Batch(data, probability.astype(np.float32))
        self._state, policy, values, priorities = self._compiled(self._state, batch)
        values = np.asarray(values)
        self._require_finite(values)
        self._policy = policy
        self.updates += len(values)
        if priorities is not None and self._update_priorities:
            self._update_priorities(keys, np.asarray(priorities))
        counts = self._counter.increment(steps=len(values)) if self._counter else {}
        if self._logger:
            means = dict(zip(self._metric_names, values.mean(0).tolist(), strict=True))
            self._logger.write(means | counts)

    def _require_finite(self, values: np.ndarray) -> None:
        if np.isfinite(values).all():
            return
        for (index, column), value in np.ndenumerate(values):
            name = self._metric_names[column]
            if name.endswith(PER_LOSS_METRICS) and not math.isfinite(value):
                raise RunError(
                    f"at learner step {self.updates + index + 1:,} the {name} is "
                    f"{'NaN' if math.isnan(value) else 'infinite'}.\n"
                    "Lower --learning-rate, or scale the observations and rewards down."
                )

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The weights for each name. "policy" gives the parts that act, by name; any other name is one part's."""
        return [self._policy if name == "policy" else jax.tree.map(np.array, self._part(name)) for name in names]

    def _part(self, name: str) -> Nest:
        held = self._state.parameters.online | self._state.parameters.statistics
        if name not in held:
            raise UsageError(f"the learner has no variables named {name!r}; it has policy, {', '.join(held)}.")
        return held[name]

    def save(self) -> State:
        """A NumPy copy of the weights, targets, optimiser states and random key."""
        return jax.tree.map(np.array, self._state)

    def restore(self, state: State) -> None:
        """Continues from what `save` gave."""
        self._set_state(state)
        self.updates = int(state.parameters.updates)

    def warm_start(self, restore: Callable[[Nest], Nest]) -> None:
        """Takes weights alone from `restore`, which fills in a nest from a checkpoint."""
        weights = restore({"parameters": self.save().parameters})["parameters"]
        self._set_state(self._state._replace(parameters=weights._replace(updates=self._state.parameters.updates)))
