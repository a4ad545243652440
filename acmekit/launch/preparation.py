from acmekit.launch.runner import prepare  # noqa: F401
