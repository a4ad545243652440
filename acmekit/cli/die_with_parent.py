"""`python -m acmekit.cli.die_with_parent ARGUMENTS`: a command that is stopped when its standard input closes.

That happens however its parent ends, so a killed sweep leaves no run behind.
"""

import os
import signal
import threading

from acmekit.cli import entry_point


def _stop_with_the_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    entry_point()
