from acmekit.training.replay_tables import open_replay, storage_of  # noqa: F401
