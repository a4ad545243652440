import concurrent.futures
import logging
import threading

import pytest
from helpers import tiny, train

from acmekit import UsageError
from acmekit.runs.logs import logging_to
from acmekit.system.notices import warn_once
from acmekit.system.worker import Worker
from acmekit.testing import Match, Reach

LOG = logging.getLogger("acmekit.test")


class Kept(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def test_threads_keep_their_own_notices_and_the_users_handlers_stay(caplog):
    logger, users, together = logging.getLogger("acmekit"), Kept(), threading.Barrier(2, timeout=30)

    def work(name):
        handler, helper = Kept(), Worker()
        with logging_to(handler):
            together.wait()
            LOG.warning(name)
            helper.submit(lambda: LOG.info(f"{name}'s helper")).result()
            together.wait()
        helper.close()
        return handler.messages

    logger.addHandler(users)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            assert list(pool.map(work, "ab")) == [["a", "a's helper"], ["b", "b's helper"]]
        assert (logger.handlers, logger.level, logger.propagate) == ([users], logging.NOTSET, True)
    finally:
        logger.removeHandler(users)
    assert {"a", "b"} <= set(users.messages)
    assert sorted(caplog.messages) == ["a", "b"]  # The root logger's handlers get what their level asks for.


def test_a_warning_while_the_environment_is_probed_reaches_each_runs_log_once(tmp_path, capsys):
    def environment(task=Match):
        warn_once(LOG, "something is odd")
        return task()

    for name in "ab":
        train(tiny(environment, 5), tmp_path / name, replay="memory", eval_episodes=0)
        assert (tmp_path / name / "logs/run.log").read_text().count("warning: something is odd") == 1
    with pytest.raises(UsageError):
        train(tiny(lambda: environment(Reach)), tmp_path / "refused")
    assert capsys.readouterr().err.count("warning: something is odd") == 3
