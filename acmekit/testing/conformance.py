"""`check_builder`: tries each of a builder's methods on a few steps of an environment."""

import contextlib
import copy
import dataclasses
import itertools
import math
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import jax
from acme.utils import counting, loggers

from acmekit import replay
from acmekit.actors import EnvironmentLoop
from acmekit.builders import registry
from acmekit.envs import NamedEnvironment, make_batch
from acmekit.envs.batch import batch_of
from acmekit.errors import AcmekitError, one_line
from acmekit.launch import Experiment
from acmekit.launch.agent import Agent
from acmekit.replay import recipes
from acmekit.replay.memory.client import require_no_extensions
from acmekit.testing import checks
from acmekit.testing.checks import CheckFailed
from acmekit.types import ActorContext

_MIN_STEPS, _MAX_STEPS, _PATIENCE_SECONDS = 200, 30_000, 20.0
_MIN_ITEMS, _LEARNER_STEPS = 16, 4


def check_builder(
    builder: Any,
    environment: Any,
    network_factory: Callable[..., Any] | None = None,
    *,
    engine: str | None = None,
    report: Callable[[str], None] = lambda line: None,
) -> None:
    """Raises `CheckFailed`, naming the method and the field, unless the builder keeps its contract.

    `environment` is an environment, a factory or a name. `report` is given a line for each check that passes.
    """
    with contextlib.ExitStack() as stack:
        environments = _environments(environment, getattr(builder, "uses_state", False), stack)
        experiment = Experiment(builder, lambda: environment, network_factory=network_factory)
        registry.check_fit(builder, environments.spaces.environment_spec())
        with _blaming("the builder cannot be pickled, so it cannot reach other processes"):
            pickle.loads(cloudpickle.dumps(builder))
        report("the builder pickles")
        with _blaming("make_networks or make_policy"):
            agent = Agent(experiment, environments.spaces)
        with _blaming("make_replay_tables"):
            tables = agent.make_tables()
        _Trial(agent, tables, engine or ("reverb" if replay.has_reverb() else "memory"), stack, report).run(
            environments
        )


def _environments(environment: Any, with_state: bool, stack: contextlib.ExitStack) -> Any:
    if hasattr(environment, "step") and not isinstance(environment, type):
        return batch_of([environment], [0], with_state)
    factory = NamedEnvironment(environment) if isinstance(environment, str) else environment
    return stack.enter_context(contextlib.closing(make_batch(factory, [0, 1], with_state)))


@contextlib.contextmanager
def _blaming(method: str) -> Iterator[None]:
    try:
        yield
    except CheckFailed:
        raise
    except Exception as error:
        raise CheckFailed(f"{method}: {error if isinstance(error, AcmekitError) else one_line(error)}") from error


class _Trial:
    """Runs on copies of the tables that never block, so that a large minimum size costs no time."""

    def __init__(self, agent: Agent, tables: list[Any], engine: str, stack: Any, report: Callable[[str], None]) -> None:
        self._agent, self._stack, self._report = agent, stack, report
        self._declared = [replay.describe(table) for table in tables]
        free: Any = {"min_size": 1, "min_diff": -float("inf"), "max_diff": float("inf"), "max_times_sampled": 0}
        free |= {"remover": "Fifo", "max_size": 2_000}
        copies = [
            recipes.table_like(
                dataclasses.replace(info, **free, sampler="Prioritized(1)" if info.uses_priorities else "Uniform"),
                table.info.signature,
            )
            for info, table in zip(self._declared, tables, strict=True)
        ]
        if engine == "memory":
            with _blaming("make_replay_tables"):
                require_no_extensions(tables)
            self._client: Any = stack.enter_context(contextlib.closing(replay.MemoryClient(copies)))
        else:
            self._client = stack.enter_context(replay.Server(copies)).client()
        checks.demand_exact_dtypes(self._client)
        self._next_element: list[Any] = []

    def _make_learner(self, seed: int) -> Any:
        with _blaming("make_learner"):
            agent, dataset = self._agent, iter(lambda: self._take(), self)
            arguments = (dataset, lambda *_, **__: loggers.NoOpLogger(), agent.spec, self._client, counting.Counter())
            return agent.builder.make_learner(jax.random.PRNGKey(seed), agent.networks, *arguments)

    def _take(self) -> Any:
        if not self._next_element:
            raise CheckFailed("make_learner: the learner must take one dataset element in each step, and no more.")
        return self._next_element.pop()

    def run(self, environments: Any) -> None:
        client = self._client
        with _blaming("make_dataset_iterator"):
            self._dataset = client.prefetch(self._agent.builder.make_dataset_iterator(client))
            self._stack.callback(self._dataset.close)
        upstream, learner = len(client.datasets), self._make_learner(0)
        self._own_datasets = client.datasets[upstream:]
        source = checks.CountingSource(learner)
        with _blaming("make_actor or make_adder"):
            context = ActorContext(0, 1, environments.size)
            actor = self._agent.make_actor(0, context, source, lambda: self._agent.make_adder(client))
        client.push(0.2)
        prefilled = client.tables()
        self._act(EnvironmentLoop(environments, actor))
        self._report("what the adder writes matches the signatures")

        before, written = checks.weights_of(learner), client.tables()
        self._step(learner)
        first = self._settled()
        for _ in range(_LEARNER_STEPS):
            self._step(learner)
        while (getattr(learner, "updates", None) or math.inf) < 2 * getattr(learner, "longest_period", 1):
            self._step(learner)
        checks.tables_can_fill(self._declared, prefilled, written)
        checks.limiters_agree(self._declared, written, first, self._settled())
        self._report("the rate limiters can make progress")
        checks.learner_learns(before, checks.weights_of(learner), learner)
        self._report("the learner stays finite and changes every module")
        with _blaming("make_actor"):
            checks.actor_follows(self._agent, actor, source, environments)
        self._report("the actor receives the weights and acts on them")
        with _blaming("the learner's save or restore"):
            self._report(self._round_trip(learner))

    def _act(self, loop: EnvironmentLoop) -> None:
        steps, deadline, main = 0, time.monotonic() + _PATIENCE_SECONDS, self._declared[0].name
        for number in itertools.count(1):
            with _blaming("make_actor, make_policy or make_adder" if number == 1 else "make_adder"):
                steps += loop.step()[0]
            if number % 50 or steps < _MIN_STEPS:
                continue
            self._client.push(0.1)
            tables, is_late = self._client.tables(), steps > _MAX_STEPS or time.monotonic() > deadline
            if (is_late or tables[main].size >= _MIN_ITEMS) and self._is_ready(0.05):
                return
            if is_late:
                empty = [name for name, table in tables.items() if not table.size]
                raise CheckFailed(
                    f"make_adder: after {steps:,} steps it has written nothing to table {empty[0]!r}, so the learner "
                    "would wait for ever."
                    if empty
                    else "make_dataset_iterator: it yields nothing, though every table has items."
                )

    def _is_ready(self, seconds: float) -> bool:
        return all(dataset.ready(seconds) for dataset in (self._dataset, *self._own_datasets))

    def _element(self) -> Any:
        with _blaming("make_dataset_iterator"):
            if not self._is_ready(_PATIENCE_SECONDS) or (element := next(self._dataset, None)) is None:
                raise CheckFailed("make_dataset_iterator: it must be endless, but it stopped yielding.")
        return element

    def _step(self, learner: Any, element: Any = None) -> None:
        self._next_element[:] = [self._element() if element is None else copy.deepcopy(element)]
        with _blaming("make_loss or the learner's step"):
            learner.step()
        if self._next_element:
            raise CheckFailed("make_learner: the learner must take one dataset element in each step, but took none.")

    def _settled(self) -> dict[str, replay.TableInfo]:
        """The tables, once the datasets have read as far ahead as they will."""
        self._is_ready(_PATIENCE_SECONDS)
        for _ in range(20):
            tables = self._client.tables()
            time.sleep(0.05)
            if all(table.samples == tables[name].samples for name, table in self._client.tables().items()):
                break
        return tables

    def _round_trip(self, learner: Any) -> str:
        try:
            state = learner.save()
        except NotImplementedError:
            return "the learner has no save(), so its runs can be evaluated but not resumed"
        twin = self._make_learner(1)
        checks.restore_through_bytes(state, twin)
        checks.same_learners(learner, twin, "after restore")
        if not self._own_datasets:  # Those would give the two different items.
            element = self._element()
            for each in (learner, twin):
                self._step(each, element)
            checks.same_learners(learner, twin, "one step after restore, so save leaves something out")
        return "save and restore round-trip"
