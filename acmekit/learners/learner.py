"""Runs a `LearnerCore` on a host: it feeds, compiles, counts, checks, logs, saves and restores."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import acme
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import protocols, replay
from acmekit.compiling import copied_to_device, options_for_gpu, options_for_learning
from acmekit.errors import RunError, UsageError
from acmekit.learners import sharding
from acmekit.learners.core import LearnerCore, stacked_metrics
from acmekit.learners.parts import Losses, Minibatcher, Part
from acmekit.learners.update import LearnerState, require_same_leaves
from acmekit.system.devices import cpu_flags, cpu_lacks_bfloat16
from acmekit.system.logs import warn_once
from acmekit.system.threads import Worker
from acmekit.types import Batch, Nest

_log = logging.getLogger(__name__)

PriorityUpdater = Callable[[np.ndarray, np.ndarray], None]
"""`(keys, priorities)`, each `[item]`."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["policy", "metrics", "is_measured", "priorities", "has_priorities"],
    meta_fields=["metric_names"],
)
@dataclasses.dataclass
class _Result:
    """The actors' weights, and a `StepOutput` with its metrics stacked, as each array costs the host a transfer."""

    policy: Nest
    metric_names: tuple[str, ...]
    metrics: jax.Array
    """`[update, metric]`"""
    is_measured: jax.Array | None
    """`[update, metric]`, or None if every update measures all."""
    priorities: jax.Array | None
    has_priorities: jax.Array | None


class Learner(acme.Learner):
    """The learner that every agent shares: it trains named parts on their losses.

    It is the host of a `LearnerCore`, which describes the arguments that are not listed here. With several local
    devices, and without `minibatches`, it splits each update's batch over them.

    Args:
        dataset: Endless super-batches, each of one or more batches on one flat axis.
        update_priorities: Called with the items' keys and priorities when a loss returns priorities.
        logger: Given the mean of each metric after every step, over the updates in which its loss was applied.
        counter: Counts the gradient updates, as `steps`.

    Attributes:
        core: The pure computation.
        dataset, update_priorities, fixed_datasets: As they were given.
        worker: With one, `step` returns while that thread computes, and whatever reads the learner waits for it.
    """

    def __init__(
        self,
        random_key: jax.Array,
        parts: Mapping[str, Part],
        losses: Losses,
        dataset: Iterator[replay.ReplaySample],
        batch_size: int,
        *,
        update_priorities: PriorityUpdater | None = None,
        logger: protocols.Logger | None = None,
        counter: protocols.Counter | None = None,
        mixed_precision: bool = False,
        minibatches: Minibatcher | None = None,
        normalise_observations: bool = True,
    ) -> None:
        core = LearnerCore(
            random_key,
            parts,
            losses,
            batch_size,
            minibatches=minibatches,
            normalise_observations=normalise_observations,
            mixed_precision=mixed_precision,
        )
        self._set_up_host(core, dataset, update_priorities, logger, counter)

    @classmethod
    def from_core(
        cls,
        core: LearnerCore,
        dataset: Iterator[replay.ReplaySample],
        *,
        update_priorities: PriorityUpdater | None = None,
        logger: protocols.Logger | None = None,
        counter: protocols.Counter | None = None,
        fixed_datasets: Sequence[Iterator[replay.ReplaySample]] = (),
    ) -> "Learner":
        """A learner that runs this core. `fixed_datasets` read its `tables`; the rest are the constructor's."""
        learner = cls.__new__(cls)
        learner._set_up_host(core, dataset, update_priorities, logger, counter, fixed_datasets)
        return learner

    def _set_up_host(
        self,
        core: LearnerCore,
        dataset: Iterator[replay.ReplaySample],
        update_priorities: PriorityUpdater | None,
        logger: protocols.Logger | None,
        counter: protocols.Counter | None,
        fixed_datasets: Sequence[Iterator[replay.ReplaySample]] = (),
    ) -> None:
        if len(fixed_datasets) != len(core.tables):
            raise UsageError(
                f"the hooks read the tables {list(core.tables)}, but the learner has {len(fixed_datasets)} datasets "
                "for them.\nGive Learner.from_core one for each as fixed_datasets, or use Builder.make_learner."
            )
        self.core = core
        self.fixed_datasets = fixed_datasets
        self.longest_period = core.longest_period
        self.mixed_precision = core.mixed_precision
        self.worker: Worker | None = None
        self.dataset = dataset
        self.update_priorities = update_priorities
        self.logger = logger
        self._counter = counter
        self._updates = 0
        self._running_step: tuple[np.ndarray, Future[_Result]] | None = None
        """The keys of the items from which the worker is learning, and what it will give."""
        self._unlogged: tuple[_Result, Mapping[str, float]] | None = None
        """The latest step with the counter's counts, if its metrics have not been read."""
        self._unsent_priorities: list[tuple[np.ndarray, _Result]] = []
        if core.mixed_precision:
            _warn_if_mixed_precision_is_slower()

        self._sharding = None if core.minibatches else sharding.over_local_devices(core.batch_size)
        options = options_for_learning(cpu_flags())
        if self._sharding:
            # A state that came back sharded in another way could not be donated, and would compile the step again.
            options = options | {"out_shardings": self._sharding.replicated}
        self._compiled = jax.jit(self._learn, donate_argnums=0, **options)
        self._compiled_measure = jax.jit(core.measure, **options_for_gpu())
        self._set_state(core.init())

    def _learn(self, state: LearnerState, batch: Batch, *samples: Nest) -> tuple[LearnerState, _Result]:
        """The one call that is compiled."""
        state, output = self.core.step(state, batch, *samples)
        policy = jax.tree.map(jnp.copy, self.core.policy(state))  # The copy outlives the donation of the state.
        names = tuple(sorted(output.metrics))
        metrics, measured = stacked_metrics(output, names)
        is_measured = measured if output.is_measured else None
        return state, _Result(policy, names, metrics, is_measured, output.priorities, output.has_priorities)

    def _set_state(self, state: LearnerState) -> None:
        if not state.parameters.updates:  # Its weights may have come from a run with other rewards.
            state = self.core.reset_reward_statistics(state)
        # Through NumPy, which drops weak types that would make the second step compile again.
        state, policy = jax.tree.map(np.array, (state, self.core.policy(state)))
        # Donating a buffer that borrows NumPy's memory can corrupt the heap.
        if self._sharding:
            self._state = copied_to_device(self._sharding.replicate(state))
            self._policy = self._sharding.on_first_device(policy)
        else:
            self._state, self._policy = copied_to_device((state, policy))

    @property
    def threaded(self) -> protocols.ThreadedLearner:
        """The learner whose steps a `worker` can compute: this one."""
        return self

    @property
    def updates(self) -> int:
        """Gradient updates so far."""
        self.finish_step()
        return self._updates

    def step(self) -> None:
        """Takes one super-batch and makes an update for each of its batches, in one compiled call."""
        self.finish_step()
        sample = next(self.dataset)
        data, keys, probability = jax.tree.map(np.asarray, (sample.data, sample.info.key, sample.info.probability))
        batch = Batch(data, probability.astype(np.float32))
        samples = [jax.tree.map(np.asarray, next(dataset).data) for dataset in self.fixed_datasets]
        if self.worker:
            self._running_step = keys, self.worker.submit(functools.partial(self._compute_step, batch, samples))
        else:
            result = self._compute_step(batch, samples)
            self._require_finite_losses(result, self._updates)
            self._count_step(keys, result)
        self._log_step()
        self.send_priorities()

    def measure(self, sample: replay.ReplaySample) -> dict[str, float]:
        """The mean of each loss and metric on a super-batch, from which nothing is learned."""
        self.finish_step()
        if self.core.minibatches:  # Its losses take other items than a dataset's.
            return {}
        batch = Batch(sample.data, jnp.asarray(sample.info.probability, jnp.float32))
        return {name: float(np.mean(values)) for name, values in self._compiled_measure(self._state, batch).items()}

    def _compute_step(self, batch: Batch, samples: Sequence[Nest]) -> _Result:
        if self._sharding:
            batch = self._sharding.shard(self.core.split(batch))
        self._state, result = self._compiled(self._state, batch, *samples)
        if self._sharding:
            result.policy = self._sharding.on_first_device(result.policy)
        return result

    def join_step(self) -> None:
        """Takes the weights from the step that the worker has, and leaves its metrics to the next `step`.

        An accelerator may still be computing them. So the next batch is uploaded and its updates are queued meanwhile.
        """
        if self._running_step is not None:
            keys, future = self._running_step
            self._running_step = None
            self._count_step(keys, future.result())

    def finish_step(self) -> None:
        """Waits for the step that the worker computes, if there is one, and checks and logs it."""
        if self._running_step is not None:
            self.join_step()
            self._log_step()

    def _count_step(self, keys: np.ndarray, result: _Result) -> None:
        """Counts a step, and hands its weights to the actors. This reads nothing from the device."""
        updates = len(result.metrics)
        self._policy = result.policy
        self._updates += updates
        self._unsent_priorities.append((keys, result))
        self._unlogged = result, self._counter.increment(steps=updates) if self._counter else {}

    def _log_step(self) -> None:
        """Waits for the metrics of the step that was counted last, and checks and logs them."""
        if self._unlogged is None:
            return
        result, counts = self._unlogged
        self._unlogged = None
        self._require_finite_losses(result, self._updates - len(result.metrics))
        if self.logger and (means := _means(result)):
            self.logger.write({**means, **counts})

    def _require_finite_losses(self, result: _Result, updates_before: int) -> None:
        metrics = np.asarray(result.metrics)
        if np.isfinite(metrics).all():
            return
        for number, row in enumerate(metrics, updates_before + 1):
            for ending in ("loss", "gradient_norm"):
                for name, value in zip(result.metric_names, row, strict=True):
                    if name.endswith(ending) and not np.isfinite(value):
                        raise RunError(
                            f"at learner step {number:,} the {name} is {'NaN' if np.isnan(value) else 'infinite'}.\n"
                            "Lower --learning-rate, or scale the observations and rewards down."
                        )

    def send_priorities(self) -> None:
        """Gives replay the priorities from the steps that have finished."""
        while self._unsent_priorities:
            keys, result = self._unsent_priorities.pop(0)
            if self.update_priorities is None or result.priorities is None:
                continue
            priorities = np.asarray(result.priorities)
            if result.has_priorities is not None:
                updates = np.asarray(result.has_priorities)
                keys = keys.reshape(len(updates), -1)[updates].ravel()
                priorities = priorities[updates]
            if len(keys):
                self.update_priorities(keys, priorities.ravel())

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The weights for each name. "policy" gives the parts that act, by name; any other name is one part's."""
        self.finish_step()
        return [self._policy if name == "policy" else jax.tree.map(np.array, self._part(name)) for name in names]

    def _part(self, name: str) -> Nest:
        parts = self._state.parameters.online | self._state.parameters.statistics
        if name not in parts:
            raise UsageError(f"the learner has no variables named {name!r}; it has policy, {', '.join(parts)}.")
        return parts[name]

    def save(self) -> LearnerState:
        """A NumPy copy of the weights, targets, optimiser states and random key."""
        self.finish_step()
        self._log_step()  # A state is never saved unchecked.
        return jax.tree.map(np.array, self._state)

    def restore(self, state: LearnerState) -> None:
        """Continues from what `save` gave. A state with other leaves or shapes is refused."""
        self.finish_step()
        require_same_leaves(state, self._state, "the state given to restore")
        self._set_state(state)
        self._updates = int(state.parameters.updates)

    def warm_start(self, restore: Callable[[Nest], Nest]) -> None:
        """Takes weights alone from `restore`, which fills in a pytree from a checkpoint.

        The two runs may have other hooks. Theirs are then left behind, and this one's parts stay new.
        """
        self.finish_step()
        parameters = jax.tree.map(np.array, self._state.parameters)
        groups = {"online": parameters.online, "target": parameters.target, "statistics": parameters.statistics}

        def take(are_hooks: bool) -> None:
            places = {
                f"parameters/{field}/{name}": (group, name)
                for field, group in groups.items()
                for name in group
                if (name in self.core.hook_parts) == are_hooks
            }
            restored = restore({path: group[name] for path, (group, name) in places.items()})
            for path, (group, name) in places.items():
                group[name] = restored[path]

        take(are_hooks=False)
        if self.core.hook_parts:
            with contextlib.suppress(UsageError):
                take(are_hooks=True)
        self._set_state(self._state._replace(parameters=parameters))


def _means(result: _Result) -> dict[str, float]:
    """Each metric's mean over the updates that applied its loss. Where none did, it is left out."""
    names, values = result.metric_names, np.asarray(result.metrics)
    if result.is_measured is None:
        return dict(zip(names, values.mean(0).tolist(), strict=True))
    is_measured = np.asarray(result.is_measured)
    sums, counts = values.sum(0, where=is_measured).tolist(), is_measured.sum(0).tolist()
    return {name: total / count for name, total, count in zip(names, sums, counts, strict=True) if count}


def _warn_if_mixed_precision_is_slower() -> None:
    if jax.default_backend() != "cpu":
        return
    if cpu_lacks_bfloat16():
        warn_once(_log, "mixed precision is slower than float32 on this CPU, which has no bfloat16 instructions")
    elif jax.__version_info__ < (0, 7):
        warn_once(_log, "mixed precision gains no speed on a CPU with JAX %s; it needs a newer one", jax.__version__)
