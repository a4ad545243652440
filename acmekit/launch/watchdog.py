"""Says what a node is stuck on."""

import contextlib
import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from acmekit.errors import AcmekitError, user_place
from acmekit.launch.stopping import Stop

_log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 5.0


@contextlib.contextmanager
def watchdog(progress: Callable[[], Any], explain: Callable[[], str], seconds: float, stop: Stop) -> Iterator[None]:
    """Warns each time `progress()` stays the same for `seconds`, and breaks into a block that ignores a signal."""
    watched, ended = threading.current_thread(), threading.Event()

    def watch() -> None:
        seen, since, due = progress(), time.monotonic(), seconds
        while not ended.wait(min(0.5, seconds)):
            if (current := progress()) != seen:
                seen, since, due = current, time.monotonic(), seconds
            elif (quiet := time.monotonic() - since) > due:
                due = 2 * quiet
                frame = sys._current_frames().get(watched.ident or 0)
                with contextlib.suppress(AcmekitError):
                    _log.warning(
                        f"no progress for {quiet:,.0f} s{user_place(traceback.extract_stack(frame))}: {explain()}"
                    )
            if stop.signal_number and stop.overdue(_STOP_GRACE_SECONDS) and not stop.is_protected and watched.ident:
                signal.pthread_kill(watched.ident, stop.signal_number)

    thread = threading.Thread(target=watch, name="acmekit-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1.0)
