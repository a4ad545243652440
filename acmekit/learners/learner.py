"""The shell around every agent's update: it compiles, counts, checks, logs, saves and restores."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import acme
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import protocols, replay
from acmekit.compiling import copied_to_device, is_jit_off, options_for_learning
from acmekit.errors import RunError, UsageError
from acmekit.learners import convolutions, jaxprs, precision, products, sharding
from acmekit.learners.metric_names import PER_LOSS_METRICS, logged_names
from acmekit.learners.minibatches import Minibatcher, update_on_minibatches
from acmekit.learners.update import (
    Losses,
    Part,
    State,
    UpdateOutput,
    initial_state,
    loss_groups,
    measuring_rewards_anew,
    update,
    with_reward_statistics,
)
from acmekit.system.threads import Worker
from acmekit.types import Batch, Nest


def _applied(period: int, numbers: range) -> list[bool]:
    """For the update of each number, counted from 1, whether it applies a loss with this period."""
    return [number % period == 0 for number in numbers]


class _Outcome(NamedTuple):
    """What a step has computed, apart from the new state."""

    keys: np.ndarray
    policy: Nest
    metrics: np.ndarray
    priorities: Sequence[jax.Array | None]


class Learner(acme.Learner):
    """The learner that every agent shares: it trains named parts on their losses.

    With several local devices, it splits each update's batch over them.

    Args:
        random_key: The source of the keys that the losses are given.
        parts: The weights to hold, by name.
        losses: One loss for all parts, or losses by the part or parts that each trains.
        dataset: Endless samples, each of one or more batches on one flat axis.
        batch_size: The items in each gradient update.
        update_priorities: Called with the items' keys and priorities when a loss returns priorities.
        logger: Given the mean of each metric after every step, over the updates in which its loss was applied.
        counter: Counts the gradient updates, as `steps`.
        mixed_precision: Whether the losses' products of weights and data, and their gradients, read bfloat16 numbers.
        minibatches: Makes the batches of each element, in place of cutting it up. The learner then uses one device,
            and sets no priorities.
        normalise_observations: Whether to update the statistics of `networks.normalised`, which is off without them.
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
        mixed_precision: bool = False,
        minibatches: Minibatcher | None = None,
        normalise_observations: bool = True,
    ) -> None:
        parts = with_reward_statistics(parts)
        self.worker: Worker | None = None
        """With one, `step` returns while that thread computes, and whatever reads the learner waits for it."""
        self._updates = 0
        self.longest_period = max((part.period for part in parts.values()), default=1)
        """The updates within which every part is trained."""
        self.mixed_precision = mixed_precision
        """Whether the networks' products read bfloat16 numbers."""
        self._parts = parts
        self._dataset = dataset
        self._batch_size = batch_size
        self._update_priorities = update_priorities
        self._logger = logger
        self._counter = counter
        self._step_under_way: Future[_Outcome] | None = None
        self._unsent_priorities: list[tuple[np.ndarray, Sequence[jax.Array | None], range]] = []
        self._acting = [name for name, part in parts.items() if part.acts]
        self._groups = loss_groups(parts, losses)
        edits: list[jaxprs.Edit] = []
        if mixed_precision:
            precision.warn_if_slower()
            self._groups = [group._replace(loss=precision.marked(group.loss)) for group in self._groups]
            edits.append(precision.round_marked)
        if jax.default_backend() == "cpu":
            edits += [convolutions.fast_on_cpu, products.fast_on_cpu]
        self._update = functools.partial(update, parts, self._groups, normalise_observations)
        self._metric_periods: dict[str, int] = {}
        """The period of each metric's loss, in the order of the compiled call's columns."""
        self._sharding = None if minibatches else sharding.over_local_devices(batch_size)
        self._uncompiled: Callable[..., Nest] = self._learn
        if minibatches:
            learn = functools.partial(update_on_minibatches, parts, self._groups, minibatches, normalise_observations)
            self._uncompiled = functools.partial(self._learn_from_minibatches, learn)
        options = options_for_learning()
        if self._sharding:
            self._uncompiled = self._learn_sharded
            # A state that came back sharded in another way could not be donated, and would compile the step again.
            options = options | {"out_shardings": self._sharding.replicated}
        # The inner `jit` makes the jaxpr one equation, so that running the edited one traces nothing again.
        self._compiled = jax.jit(jaxprs.edited(jax.jit(self._uncompiled), edits), donate_argnums=0, **options)
        self._set_state(initial_state(parts, random_key))

    def _set_state(self, state: State) -> None:
        state = measuring_rewards_anew(self._parts, state)
        # Through NumPy, which drops weak types that would make the second step compile again.
        state, policy = jax.tree.map(np.array, (state, self._policy_of(state)))
        # Donating a buffer that borrows NumPy's memory can corrupt the heap.
        if self._sharding:
            self._state = copied_to_device(self._sharding.replicate(state))
            self._policy = self._sharding.on_first_device(policy)
        else:
            self._state, self._policy = copied_to_device((state, policy))

    def _policy_of(self, state: State) -> Nest:
        held = state.parameters.online | state.parameters.statistics
        return {name: held[name] for name in self._acting}

    def _learn(self, state: State, batch: Batch) -> tuple[State, Nest, jax.Array, list[jax.Array | None]]:
        """The new state, the actors' weights, the metrics as `[update, metric]`, and each loss's priorities."""
        count = self._updates_in(len(batch.probability))
        if count == 1:
            state, outputs = self._update(state, batch)
        else:
            batches = jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), batch)
            state, outputs = jax.lax.scan(self._update, state, batches)
        values = self._metric_table(outputs, count)
        policy = self._copy_for_actors(state)
        priorities = jax.tree.map(jnp.ravel, [output.priorities for output in outputs])
        return state, policy, values, priorities

    def _learn_sharded(self, state: State, batches: Batch) -> tuple[State, Nest, jax.Array, list[jax.Array | None]]:
        """As `_learn`, for `[update, batch, ...]`. Priorities keep those axes, as merging them would move items."""
        count = len(batches.probability)
        if count == 1:
            state, outputs = self._update(state, jax.tree.map(lambda leaf: leaf[0], batches))
        else:
            state, outputs = jax.lax.scan(self._update, state, batches)
        values = self._metric_table(outputs, count)
        return state, self._copy_for_actors(state), values, [output.priorities for output in outputs]

    def _learn_from_minibatches(
        self, learn: Callable[[State, Batch], tuple[State, list[UpdateOutput]]], state: State, element: Batch
    ) -> tuple[State, Nest, jax.Array, list[None]]:
        """As `_learn`, with as many updates as `learn` makes."""
        state, outputs = learn(state, element)
        values = self._metric_table(outputs, len(outputs[0].metrics["loss"]))
        return state, self._copy_for_actors(state), values, [None] * len(outputs)

    def _metric_table(self, outputs: Sequence[UpdateOutput], count: int) -> jax.Array:
        """The metrics of `count` updates as `[update, metric]`. Notes the columns in `_metric_periods`."""
        all_names = logged_names([group.names for group in self._groups], [output.metrics for output in outputs])
        columns = {}
        periods = {}
        for group, output, names in zip(self._groups, outputs, all_names, strict=True):
            for name, value in output.metrics.items():
                columns[names[name]] = value.reshape(count)
                periods[names[name]] = group.period
        # learner.csv has the losses first. The rest keep their order after one update, and are sorted after several.
        order = sorted(columns if count == 1 else sorted(columns), key=lambda name: not name.endswith("loss"))
        self._metric_periods = {name: periods[name] for name in order}
        return jnp.stack([columns[name] for name in order], axis=1)

    def _copy_for_actors(self, state: State) -> Nest:
        """The actors' weights, in buffers that outlive the donation of the state."""
        return jax.tree.map(jnp.copy, self._policy_of(state))

    def _updates_in(self, items: int) -> int:
        if items > self._batch_size and items % self._batch_size:
            raise UsageError(
                f"a dataset element holds {items:,} items, which is no multiple of batch_size ({self._batch_size:,})."
                "\nMake make_dataset_iterator yield batch_size × num_sgd_steps_per_step items at a time."
            )
        return max(1, items // self._batch_size)

    @property
    def threaded(self) -> protocols.ThreadedLearner:
        """The learner whose steps a `worker` can compute: this one."""
        return self

    @property
    def updates(self) -> int:
        """Gradient updates so far."""
        self.finish_step()
        return self._updates

    @updates.setter
    def updates(self, updates: int) -> None:
        self._updates = updates

    def step(self) -> None:
        """Takes one dataset element and makes an update for each of its batches, in one compiled call."""
        self.begin_step(self.worker)
        if self.worker is None:
            self.finish_step()
        self.send_priorities()

    def begin_step(self, worker: Worker | None = None) -> None:
        """The first part of `step`: takes the element, and has `worker` compute. Without one, this thread does."""
        self.finish_step()
        sample = next(self._dataset)
        data, keys, probability = jax.tree.map(np.asarray, (sample.data, sample.info.key, sample.info.probability))
        compute = functools.partial(self._compute_outcome, keys, Batch(data, probability.astype(np.float32)))
        if worker:
            self._step_under_way = worker.submit(compute)
        else:
            done: Future[_Outcome] = Future()
            done.set_result(compute())
            self._step_under_way = done

    def _compute_outcome(self, keys: np.ndarray, batch: Batch) -> _Outcome:
        learn: Callable[..., Nest] = self._compiled
        if is_jit_off():  # Someone is debugging, and wants a loss to see real arrays.
            if self.mixed_precision:
                raise UsageError("mixed precision edits a traced program, so it needs jit.\nTurn one of the two off.")
            learn = self._uncompiled
        if self._sharding:
            batch = self._sharding.split(batch, self._updates_in(len(batch.probability)))
        self._state, policy, values, priorities = learn(self._state, batch)
        if self._sharding:
            policy = self._sharding.on_first_device(policy)
        return _Outcome(keys, policy, np.asarray(values), priorities)

    def finish_step(self) -> None:
        """Waits for the step that has begun, if there is one, and checks, counts and logs it."""
        under_way = self._step_under_way
        if under_way is None:
            return
        self._step_under_way = None
        keys, policy, values, priorities = under_way.result()
        self._require_finite(values)
        self._policy = policy
        numbers = range(self.updates + 1, self.updates + 1 + len(values))
        self.updates += len(values)
        self._unsent_priorities.append((keys, priorities, numbers))
        counts = self._counter.increment(steps=len(values)) if self._counter else {}
        if self._logger and (means := self._means(values, numbers)):
            self._logger.write(means | counts)

    def send_priorities(self) -> None:
        """The last part of `step`: gives replay the priorities from the steps that have finished."""
        while self._unsent_priorities:
            self._send_priorities(*self._unsent_priorities.pop(0))

    def _send_priorities(self, keys: np.ndarray, priorities: Sequence[jax.Array | None], numbers: range) -> None:
        """Gives each item the priority from the last loss that set one, in the update whose batch held the item."""
        if self._update_priorities is None:
            return
        given = [
            (group.period, np.asarray(values).ravel())
            for group, values in zip(self._groups, priorities, strict=True)
            if values is not None
        ]
        if not given:
            return
        last_period, last_values = given[-1]
        if last_period == 1:
            self._update_priorities(keys, last_values)
            return
        chosen = np.zeros(len(keys), np.float32)
        is_set = np.zeros(len(keys), bool)
        for period, values in given:
            is_applied = np.repeat(_applied(period, numbers), len(keys) // len(numbers))
            chosen = np.where(is_applied, values, chosen)
            is_set |= is_applied
        if is_set.any():
            self._update_priorities(keys[is_set], chosen[is_set])

    def _means(self, values: np.ndarray, numbers: range) -> dict[str, float]:
        """Each metric's mean over those of these updates that applied its loss. Where none did, it is left out."""
        if self.longest_period == 1:
            return dict(zip(self._metric_periods, values.mean(0).tolist(), strict=True))
        means = {}
        for (name, period), column in zip(self._metric_periods.items(), values.T, strict=True):
            applied = column[_applied(period, numbers)]
            if len(applied):
                means[name] = float(applied.mean())
        return means

    def _require_finite(self, values: np.ndarray) -> None:
        if np.isfinite(values).all():
            return
        for (index, column), value in np.ndenumerate(values):
            name = list(self._metric_periods)[column]
            if name.endswith(PER_LOSS_METRICS) and not math.isfinite(value):
                raise RunError(
                    f"at learner step {self.updates + index + 1:,} the {name} is "
                    f"{'NaN' if math.isnan(value) else 'infinite'}.\n"
                    "Lower --learning-rate, or scale the observations and rewards down."
                )

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The weights for each name. "policy" gives the parts that act, by name; any other name is one part's."""
        self.finish_step()
        return [self._policy if name == "policy" else jax.tree.map(np.array, self._part(name)) for name in names]

    def _part(self, name: str) -> Nest:
        held = self._state.parameters.online | self._state.parameters.statistics
        if name not in held:
            raise UsageError(f"the learner has no variables named {name!r}; it has policy, {', '.join(held)}.")
        return held[name]

    def save(self) -> State:
        """A NumPy copy of the weights, targets, optimiser states and random key."""
        self.finish_step()
        return jax.tree.map(np.array, self._state)

    def restore(self, state: State) -> None:
        """Continues from what `save` gave."""
        self.finish_step()
        self._set_state(state)
        self.updates = int(state.parameters.updates)

    def warm_start(self, restore: Callable[[Nest], Nest]) -> None:
        """Takes weights alone from `restore`, which fills in a nest from a checkpoint."""
        weights = restore({"parameters": self.save().parameters})["parameters"]
        self._set_state(self._state._replace(parameters=weights._replace(updates=self._state.parameters.updates)))
