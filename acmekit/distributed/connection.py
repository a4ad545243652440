from acmekit.launch.control.connection import *  # noqa: F403
