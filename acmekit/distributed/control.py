from acmekit.launch.control import *  # noqa: F403
from acmekit.runs.channels import PREFIX, channel_names  # noqa: F401
