"""The public path of PPO's loss terms."""

from acmekit.builders.ppo.loss import advantages, clipped_losses

__all__ = ["advantages", "clipped_losses"]
