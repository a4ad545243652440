from acmekit.launch.placement import *  # noqa: F403
