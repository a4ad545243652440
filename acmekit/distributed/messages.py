from acmekit.launch.control.messages import *  # noqa: F403
