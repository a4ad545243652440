import concurrent.futures
import logging
import re
import threading

import pytest
from helpers import tiny, train

from acmekit import UsageError
from acmekit.system.logs import logging_to, warn_once
from acmekit.system.threads import Worker
from acmekit.testing import Match, Reach

LOG = logging.getLogger("acmekit.test")


class Kept(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def test_runs_in_threads_keep_their_own_notices_and_the_users_handlers_stay(tmp_path, caplog):
    logger, users, together = logging.getLogger("acmekit"), Kept(), threading.Barrier(2, timeout=120)

    def work(name):
        def speak_while_both_runs_are_open(state):
            together.wait()
            LOG.warning(f"said by {name}")
            together.wait()
            return True

        train(tiny(), tmp_path / name, eval_episodes=0, callbacks=speak_while_both_runs_are_open, callback_every=1)
        return re.findall("said by (.)", (tmp_path / name / "logs/run.log").read_text())

    logger.addHandler(users)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            assert list(pool.map(work, "ab")) == [["a"], ["b"]]
        assert (logger.handlers, logger.level, logger.propagate) == ([users], logging.NOTSET, True)
    finally:
        logger.removeHandler(users)
    assert {"said by a", "said by b"} <= set(users.messages) & set(caplog.messages)
    assert {record.levelname for record in caplog.records} == {"WARNING"}  # What the root logger's level asks for.


def test_a_helper_thread_logs_where_the_thread_that_it_serves_does():
    handler, helper = Kept(), Worker()
    with logging_to(handler):
        helper.submit(lambda: LOG.info("helping")).result()
    helper.close()
    assert handler.messages == ["helping"]


def test_a_warning_while_the_environment_is_probed_reaches_each_runs_log_once(tmp_path, capsys):
    def environment(task=Match):
        warn_once(LOG, "something is odd")
        return task()

    for name in "ab":
        train(tiny(environment, 50), tmp_path / name, eval_episodes=0)
        assert (tmp_path / name / "logs/run.log").read_text().count("warning: something is odd") == 1
    with pytest.raises(UsageError):
        train(tiny(lambda: environment(Reach)), tmp_path / "refused")
    assert capsys.readouterr().err.count("warning: something is odd") == 3
