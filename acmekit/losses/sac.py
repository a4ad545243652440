"""The public path of SAC's loss terms."""

from acmekit.builders.sac.loss import policy_loss, td_errors, temperature_loss, truncated_targets

__all__ = ["policy_loss", "td_errors", "temperature_loss", "truncated_targets"]
