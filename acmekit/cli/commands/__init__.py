"""The subcommands. Each is a module with `main(arguments) -> exit status`, which is imported only when it is run."""

COMMANDS = {
    "train": "train an agent on an environment",
    "resume": "continue a run from its latest checkpoint",
    "restore": "bring back the run that --overwrite replaced",
    "eval": "play episodes with a run's policy, and record a video",
    "record": "write episodes of a run's policy as a data set",
    "status": "show what a run is doing, and what holds it back",
    "report": "write the curves of runs as one HTML page",
    "sweep": "train a grid of settings and seeds",
    "export": "write a run's policy as a file that needs only JAX",
    "tables": "show the replay tables that an agent would declare",
    "list": "show the agents and their presets",
    "check": "check in seconds that a builder keeps its contract",
    "serve": "run the replay node alone",
    "learn": "run the learner node alone",
    "act": "run one actor node alone",
    "doctor": "check the installation",
}
"""Each command's name, and its line in the help."""
