"""Haiku building blocks, and each agent's default networks."""

from acmekit.networks.base import Network, action_mask, as_network, mask_logits
from acmekit.networks.distributions import TanhGaussian
from acmekit.networks.dqn import DQNNetworks, make_dqn_networks
from acmekit.networks.sac import SACNetworks, make_sac_networks
from acmekit.networks.torsos import encode, mlp, q_head

__all__ = [
    "DQNNetworks",
    "Network",
    "SACNetworks",
    "TanhGaussian",
    "action_mask",
    "as_network",
    "encode",
    "make_dqn_networks",
    "make_sac_networks",
    "mask_logits",
    "mlp",
    "q_head",
]
