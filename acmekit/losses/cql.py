"""The public path of CQL's loss terms."""

from acmekit.builders.cql.loss import cloning_loss, discrete_penalty, sampled_penalty

__all__ = ["cloning_loss", "discrete_penalty", "sampled_penalty"]
