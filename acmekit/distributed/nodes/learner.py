from acmekit.launch.nodes.learner import learn  # noqa: F401
