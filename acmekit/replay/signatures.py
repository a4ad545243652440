from acmekit.replay.spec.signatures import columns  # noqa: F401
