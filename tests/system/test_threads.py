import pytest

from acmekit.system.threads import Worker


def test_a_workers_error_is_raised_once():
    worker = Worker()
    worker.submit(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        worker.wait(120)
    assert worker.submit(lambda: 2).result() == 2 and worker.wait(120)
    worker.close()
