"""Demonstrations as an option of the agents that learn from replay: a second table, with a share of every batch."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
import numpy.typing as npt

from acmekit import acme_compat, data, replay
from acmekit.builders.base import Builder, NetworksT, PolicyT
from acmekit.builders.offline import DatasetConfig, fixed_table, load
from acmekit.errors import UsageError
from acmekit.settings import setting
from acmekit.specs import EnvironmentSpec

TABLE = "demonstrations"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemonstrationsConfig(DatasetConfig):
    """The settings of demonstrations."""

    dataset_share: float = setting(0.25, "The share of each batch that comes from --dataset.", above=0, maximum=1)

    def unused_settings(self) -> dict[str, str]:
        """The share, where there is no data set."""
        unused = super().unused_settings()
        if not self.dataset:
            unused["dataset_share"] = "without dataset"
        return unused


def mixed_in(first: replay.ReplaySample, second: replay.ReplaySample, batch_size: int) -> replay.ReplaySample:
    """`first`, with an equal part of `second` at the start of each batch. Those get an average importance weight."""
    batch_starts = np.arange(0, len(first.info.key), batch_size)
    rows = (batch_starts[:, None] + np.arange(len(second.info.key) // len(batch_starts))).ravel()

    def replaced(old: npt.ArrayLike, new: npt.ArrayLike) -> np.ndarray:
        mixed = np.array(old)
        mixed[rows] = new
        return mixed

    info = replay.SampleInfo(
        key=replaced(first.info.key, second.info.key),
        probability=replaced(first.info.probability, np.mean(first.info.probability)),
        table_size=replaced(first.info.table_size, second.info.table_size),
        priority=replaced(first.info.priority, second.info.priority),
    )
    leaves, structure = jax.tree.flatten(first.data)
    return replay.ReplaySample(info, structure.unflatten(map(replaced, leaves, jax.tree.leaves(second.data))))


class DemonstratedBuilder(Builder[NetworksT, PolicyT]):
    """The base of an agent with a `DemonstrationsConfig`. Without a data set, it adds nothing to `Builder`."""

    def with_demonstrations(self, table: "replay.Table", environment_spec: EnvironmentSpec) -> list["replay.Table"]:
        """The experience table and, if the config names a data set, a table for that with the same signature."""
        name = self.config.dataset
        if not name:
            return [table]
        episodes = data.DataSet(name)
        episodes.check(environment_spec)
        period = acme_compat.sequence_period_of(self.config) or 1
        most_items = episodes.num_steps // period + episodes.num_episodes
        return [table, fixed_table(TABLE, most_items, table.info.signature)]

    def write_fixed_data(
        self, replay_client: replay.ReplayClient, environment_spec: EnvironmentSpec, policy: PolicyT
    ) -> None:
        """Writes any demonstrations. They keep their own goals, as no environment is at hand to compute rewards."""
        if name := self.config.dataset:
            plain = acme_compat.copy_with_settings(self, {"hindsight": False}) if self.uses_goals else self
            adder = acme_compat.make_adder(plain, replay_client, environment_spec, policy)
            load(name, adder, TABLE, environment_spec, self.extras_spec(environment_spec, policy))

    def make_dataset_iterator(self, replay_client: replay.ReplayClient) -> Iterator[replay.ReplaySample]:
        """Elements of `batch_size × num_sgd_steps_per_step` items, with any demonstrations in each batch."""
        experience = super().make_dataset_iterator(replay_client)
        config, client = self.config, replay.as_client(replay_client)
        if not config.dataset:
            return experience
        if TABLE not in client.tables():
            raise UsageError(
                f"{type(self).__name__} declares no table for the data set.\n"
                "Have its make_replay_tables return self.with_demonstrations(table, environment_spec)."
            )
        count = max(1, round(config.dataset_share * config.batch_size))
        demonstrations = client.dataset(TABLE, count * config.num_sgd_steps_per_step)
        return map(functools.partial(mixed_in, batch_size=config.batch_size), experience, demonstrations)
