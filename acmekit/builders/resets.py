"""Periodic resets of the networks, around any agent."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
import optax

from acmekit.builders.wrappers import WrapperBuilder
from acmekit.errors import UsageError
from acmekit.learners import Hooks, LearnerState, Part, start_afresh
from acmekit.learners.update import is_due
from acmekit.networks import without_state
from acmekit.settings import Settings, setting, spelled
from acmekit.specs import EnvironmentSpec

_KEPT_WITHOUT_REPLAY = 0.8


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResetsConfig(Settings):
    """The settings of resets."""

    reset_period: int = setting(
        20_000, "Gradient updates between resets. Unless given, a fifth of the run.", minimum=1, schedule="updates"
    )
    reset_until: int | None = setting(
        None,
        "No reset follows this update, so that the agent recovers. Unless given, half of the run.",
        minimum=1,
        schedule="updates",
    )
    reset_parts: tuple[str, ...] = setting((), "The parts to reset. With none, all that the agent trains.")
    reset_keep: float | None = setting(
        None,
        "The old weights' share in the new. With none, 0, or 0.8 for an on-policy agent, which has no replay.",
        minimum=0,
        maximum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reset_until is not None and self.reset_period > self.reset_until:
            raise UsageError(
                f"reset_period ({self.reset_period:,}) is larger than reset_until ({self.reset_until:,}), so nothing "
                f"would be reset.\nLower {spelled('reset_period')}, or raise {spelled('reset_until')}, which is half "
                "of the run unless given."
            )


class ResetsBuilder(WrapperBuilder[Any, Any]):
    """Periodic resets (Nikishin et al., 2022): the networks start afresh, while replay stays."""

    wrapper_config: ResetsConfig
    wrapper_config_class = ResetsConfig
    run_shares: ClassVar = {"reset_period": 0.2, "reset_until": 0.5}

    def make_hooks(self, random_key: jax.Array, networks: Any, environment_spec: EnvironmentSpec) -> list[Hooks]:
        """Gives the agent's parts new weights, targets and optimiser states, when that is due."""
        config = self.wrapper_config
        last_update = np.uint32(min(config.reset_until or np.inf, np.iinfo(np.uint32).max))
        keep = config.reset_keep
        if keep is None:
            keep = _KEPT_WITHOUT_REPLAY if self.on_policy else 0.0

        def new_parts(key: jax.Array) -> dict[str, Part]:
            parts = self.make_parts(key, networks, environment_spec)
            trained = {name: part for name, part in parts.items() if part.optimizer}
            if unknown := [name for name in config.reset_parts if name not in trained]:
                raise UsageError(
                    f"the agent trains no part {unknown[0]!r}.\n"
                    f"Give {spelled('reset_parts')} some of {', '.join(trained)}."
                )
            return {name: trained[name] for name in config.reset_parts or trained}

        if config.reset_parts:
            new_parts(random_key)  # A wrong name is refused now, and not at the first update.

        def reset(state: LearnerState, key: jax.Array) -> LearnerState:
            parts = new_parts(key)
            for name, part in parts.items():
                old, fresh = without_state((state.parameters.online[name], part.params))
                parts[name] = part._replace(params=optax.incremental_update(old, fresh, keep))
            return start_afresh(state, parts)

        def reset_if_due(state: LearnerState, key: jax.Array) -> LearnerState:
            updates = state.parameters.updates
            is_now = is_due(updates, config.reset_period) & (updates <= last_update)
            return jax.lax.cond(is_now, reset, lambda state, key: state, state, key)

        return [*super().make_hooks(random_key, networks, environment_spec), Hooks(weights=reset_if_due)]
