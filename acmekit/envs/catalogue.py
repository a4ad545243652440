"""Environments by name, and the choice of an adapter for whatever a factory returns."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import dm_env
import gymnasium
import pettingzoo

from acmekit import references
from acmekit.envs import suites
from acmekit.envs.adapters import DmEnvironment, Environment, GymnasiumEnvironment
from acmekit.envs.multi_agent import TeamEnvironment
from acmekit.errors import AcmekitError, FactoryError, UsageError, missing_extra, one_line, suggest

# Below this, separate copies step faster than NumPy's batched form.
_SMALLEST_VECTOR = 4


def make_environment(name: str, seed: int | None = None, **arguments: object) -> Environment:
    """Builds an environment by any name that the command line takes, passing it the `arguments`."""
    return adapt(NamedEnvironment(name, arguments)(seed), seed)


def adapt(environment: object, seed: int | None = None) -> Environment:
    """Wraps a Gymnasium, dm_env or PettingZoo parallel environment in its adapter, and refuses anything else.

    `seed` seeds the first episode. An environment that is already wrapped keeps its own seed, if it has one.
    """
    if isinstance(environment, Environment):
        if environment.next_seed is None:
            environment.next_seed = seed
        return environment
    if isinstance(environment, dm_env.Environment):
        return DmEnvironment(environment)
    if isinstance(environment, gymnasium.Env):
        return GymnasiumEnvironment(environment, seed)
    if isinstance(environment, pettingzoo.ParallelEnv):
        return TeamEnvironment(environment, seed)
    if isinstance(environment, pettingzoo.AECEnv):
        raise UsageError(
            "this PettingZoo environment is turn-based, but acmekit needs agents that act at the same time.\n"
            "Use its parallel_env(), if it has one."
        )
    raise UsageError(
        f"the environment factory returned {environment!r:.80}.\n"
        "It must return a gymnasium.Env, a dm_env.Environment or a pettingzoo.ParallelEnv."
    )


@dataclasses.dataclass(frozen=True)
class NamedEnvironment:
    """An environment factory that is only a name and arguments, so that a run directory can record it.

    Attributes:
        name: A Gymnasium id, a name in a suite such as `dmc/cartpole/swingup`, or a reference to the user's own
            factory, as `package.module:factory` or `file.py:factory`. A file's path is made absolute.
        arguments: Keyword arguments for the environment.
    """

    name: str
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        where, _, name = self.name.rpartition(":")
        if where.endswith(".py"):
            object.__setattr__(self, "name", f"{os.path.abspath(os.path.expanduser(where))}:{name}")

    def user_factory(self) -> Callable[..., object] | None:
        """Imports the user's own factory that the name refers to. None for a Gymnasium id or a name in a suite."""
        where, _, name = self.name.rpartition(":")
        # Gymnasium has a `module:Name-v0` form of its own, whose second half is no identifier.
        if where and name.isidentifier():
            return references.resolve(self.name)
        return None

    def __call__(self, seed: int | None = None) -> object:
        """Builds a new environment, not yet wrapped by `adapt`."""
        try:
            return self._build(seed)
        except AcmekitError:
            raise
        except Exception as error:
            hint = "\nCheck the --env-arg names and values." if self.arguments else ""
            raise FactoryError(f"cannot build the environment {self.name}: {one_line(error)}{hint}") from error

    def _build(self, seed: int | None) -> object:
        if factory := self.user_factory():
            seeding = {"seed": seed} if "seed" in inspect.signature(factory).parameters else {}
            return factory(**(seeding | self.arguments))
        if self.name.endswith(".py"):
            raise UsageError(f"name the function in that file that builds the environment: {self.name}:make_env")
        if suite := suites.SUITES.get(self.name.partition("/")[0]):
            return suite(self.name, seed, self.arguments)
        if suites.is_atari(self.name):
            return suites.atari(self.name, self.arguments)
        return _gymnasium(self.name, self.arguments)

    def native_vector(self, size: int) -> gymnasium.vector.VectorEnv | None:
        """The environment's own vectorised implementation with `size` copies, or None where separate copies suit.

        That implementation may take other arguments than the single one, so it is used only when there are none.
        """
        if self.arguments or size < _SMALLEST_VECTOR or ":" in self.name:
            return None
        if suites.is_atari(self.name):
            return suites.atari_vector(self.name, size)
        if self.name in gymnasium.registry and gymnasium.spec(self.name).vector_entry_point:
            return gymnasium.make_vec(self.name, size)
        return None


def _gymnasium(name: str, arguments: dict[str, Any]) -> gymnasium.Env:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return gymnasium.make(name, disable_env_checker=True, **arguments)
    except gymnasium.error.DependencyNotInstalled:
        raise missing_extra(name, "envs") from None
    except gymnasium.error.Error:
        if name in gymnasium.registry or ":" in name:
            raise
        hint = suggest(name, gymnasium.registry, "Give a Gymnasium id, package.module:factory or file.py:factory.")
        raise UsageError(f"unknown environment {name!r}. {hint}") from None
