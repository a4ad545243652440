"""Haiku building blocks, and each agent's default networks."""

from acmekit.networks.base import Network, action_mask, as_network, mask_logits
from acmekit.networks.distributions import TanhGaussian, from_bounds, to_bounds
from acmekit.networks.dqn import DQNNetworks, make_dqn_networks
from acmekit.networks.impala import make_impala_networks
from acmekit.networks.layers import batch_renorm, dropout, with_weight_noise
from acmekit.networks.maddpg import MADDPGNetworks, make_maddpg_networks
from acmekit.networks.ppo import make_ppo_networks
from acmekit.networks.r2d2 import make_r2d2_networks
from acmekit.networks.recurrent import SequenceNetworks, StepInputs, lstm, lstm_memory, over_time
from acmekit.networks.sac import SACNetworks, make_sac_networks
from acmekit.networks.state import without_state
from acmekit.networks.torsos import encode, head, mlp, q_head, renormalised_mlp, residual_mlp
from acmekit.normalisers.observations import normalised

__all__ = [
    "DQNNetworks",
    "MADDPGNetworks",
    "Network",
    "SACNetworks",
    "SequenceNetworks",
    "StepInputs",
    "TanhGaussian",
    "action_mask",
    "as_network",
    "batch_renorm",
    "dropout",
    "encode",
    "from_bounds",
    "head",
    "lstm",
    "lstm_memory",
    "make_dqn_networks",
    "make_impala_networks",
    "make_maddpg_networks",
    "make_ppo_networks",
    "make_r2d2_networks",
    "make_sac_networks",
    "mask_logits",
    "mlp",
    "normalised",
    "over_time",
    "q_head",
    "renormalised_mlp",
    "residual_mlp",
    "to_bounds",
    "with_weight_noise",
    "without_state",
]
