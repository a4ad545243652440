"""A policy's compiled step, called from the host with one transfer each way."""

from typing import Any

import jax
import numpy as np

from acmekit.actors.packing import Packed
from acmekit.actors.policy import Policy, PolicyInput
from acmekit.compiling import copied_to_device, is_jit_off
from acmekit.system import devices
from acmekit.types import Counts, Nest

# A core computes this much in about 200 µs, which is an estimate of a small call to a GPU with its transfers.
_MAX_CPU_FLOPS = 1e7


class PolicyCall:
    """Steps a policy for one batch of environments, and holds its state and its random key between steps.

    Args:
        policy: What to run.
        key: The first random key.
        rank: Each environment's rank.
        reward_shape: The shape of one environment's reward.
        act_on: Where to compute, if JAX has an accelerator.
    """

    def __init__(
        self, policy: Policy, key: Nest, rank: np.ndarray, reward_shape: tuple[int, ...], act_on: devices.ActOn
    ) -> None:
        self.size = len(rank)
        self.key = key
        self.state = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], self.size, 0), policy.initial_state)
        self._policy = policy
        self._rank = rank
        self._reward_shape = reward_shape
        self._act_on = act_on
        self._device: jax.Device | None = None
        """Where it computes. With None, JAX has only the CPU."""
        self._observation_kind: object = None
        self._given_params: Nest = None
        self._params: Nest = None

    def __call__(
        self, params: Nest, observation: Nest, reward: np.ndarray | float, first: np.ndarray | bool, counts: Counts
    ) -> tuple[Nest, Nest]:
        """The actions and the extras, as NumPy arrays. The state starts afresh where `first` is true."""
        leaves, structure = jax.tree_util.tree_flatten(observation)
        kind = structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
        if kind != self._observation_kind:
            self._prepare(params, observation)
            self._observation_kind = kind

        for view, leaf in zip(self._observation_views, leaves, strict=True):
            view[...] = leaf
        self._key_view[...] = self.key
        self._first_view[...] = first
        inputs = self._input_views
        inputs.reward[...] = reward
        inputs.actor_steps[...], inputs.learner_steps[...] = counts
        self.state, outputs = self._policy.compiled_actor_step(self.on_device(params), self.state, self._inputs)
        self.key, action, extras = outputs.views()
        return action, extras

    def _prepare(self, params: Nest, observation: Nest) -> None:
        """Lays out the inputs for observations like this one, and chooses the device."""
        reward = np.zeros((self.size, *self._reward_shape), np.float32)
        inputs = PolicyInput(observation, reward, self._rank, np.float32(0), np.float32(0))  # type: ignore[arg-type]
        first = np.zeros(self.size, np.int32)  # Booleans would travel in an array of their own.
        self._inputs = Packed.of((self.key, first, inputs), np)
        self._key_view, self._first_view, self._input_views = self._inputs.views()
        self._observation_views = jax.tree.leaves(self._input_views.observation)

        if devices.has_accelerator():
            self._device = self._choose_device(params)
            self.state = jax.device_put(self.state, self._device)
            self._given_params = None

    def _choose_device(self, params: Nest) -> jax.Device:
        cpu = devices.host_cpu()
        if cpu is None or self._act_on == "accelerator":
            return devices.default_device()
        if self._act_on == "cpu" or is_jit_off():
            return cpu
        on_cpu = jax.device_put((params, self.state), cpu)
        costs: Any = self._policy.compiled_actor_step.lower(*on_cpu, self._inputs).cost_analysis()
        # A step without weights or state is lowered for the accelerator, for which JAX may give no estimate.
        return cpu if costs is None or costs["flops"] <= _MAX_CPU_FLOPS else devices.default_device()

    def on_device(self, params: Nest) -> Nest:
        """The weights where the policy computes, as JAX runs a call where they lie. Each version moves once."""
        if params is not self._given_params:
            self._given_params = self._params = params
            if self._device:
                # From a GPU, `device_put` alone would wait for each array before it asks for the next.
                fetched = jax.device_get(params) if self._device.platform == "cpu" else params
                self._params = jax.device_put(fetched, self._device)
            elif not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(params)):
                self._params = copied_to_device(params)
        return self._params
