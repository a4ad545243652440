from acmekit.training.replay_tables import save_snapshot as save  # noqa: F401
