from acmekit.launch.runner import execute  # noqa: F401
