"""The data sets that a release wrote still open, with the episodes that they held."""

import pytest
from released import specimens


@pytest.mark.stack
@pytest.mark.parametrize("data_set", specimens.recorded("data-set"))
def test_a_data_set_gives_its_recorded_episodes(data_set):
    episodes = specimens.episodes_in(data_set)
    assert len(episodes) == 3 and episodes == specimens.read(data_set.with_suffix(".json"))
