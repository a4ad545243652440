from acmekit.runs.summary import stop_message  # noqa: F401
