"""What only the Reverb engine does: loading Reverb, its server, and its client's waits."""

import gc
import socket
import sys
import threading
import time

import jax
import numpy as np
import psutil
import pytest
from acme.types import Transition
from helpers import drain, queue, wait_until
from tables import ITEMS, ON_REVERB, packed

from acmekit import RunError, UsageError, replay
from acmekit.replay.reverb import loading

pytestmark = ON_REVERB


def prioritised():
    return replay.recipes.prioritized("t", 10, exponent=1)


def test_nested_items_come_back_from_a_packed_table_as_they_went_in():
    signature = replay.signature(jax.tree.map(lambda leaf: leaf[0], ITEMS))
    with replay.Server([packed(queue(signature=signature))]) as server:
        server.client().add_batch("priority_table", ITEMS)
        reader = server.client()
        wait_until(lambda: reader.tables()["priority_table"].size == 2)
        back = drain(reader)
    assert isinstance(back, Transition)
    jax.tree.map(lambda got, sent: np.testing.assert_array_equal(got, sent, strict=True), back, ITEMS)


def test_fields_are_checked_by_name_though_reverb_checks_only_their_position():
    with replay.Server([queue("t", replay.signature({"a": np.zeros(2, np.float32), "b": np.int32(0)}))]) as server:
        client = server.client()
        with pytest.raises(UsageError, match="c is written but not declared; b is declared but not"):
            client.add_batch("t", {"a": np.zeros((1, 2)), "c": np.zeros(1, int)})
        with pytest.raises(UsageError, match="b is declared as int32"):
            client.add_batch("t", {"a": np.zeros((1, 2)), "b": np.zeros(1)})


def test_a_blocked_insert_reports_the_address_the_size_and_the_limiter(monkeypatch, caplog):
    def give_up():
        if "holds 2 of 2" in caplog.text:
            raise TimeoutError

    monkeypatch.setattr("acmekit.replay.client.STALL_SECONDS", 0.1)
    with replay.Server([replay.Table.queue("t", 2)]) as server:
        own = server.client()
        own.on_wait = give_up
        with pytest.raises(TimeoutError):
            own.add_batch("t", {"x": np.arange(40)})
    assert (
        f"replay at {server.address}, where table 't' holds 2 of 2" in caplog.text and "blocks inserts" in caplog.text
    )


def test_a_stopped_server_leaves_no_threads_though_a_dataset_was_waiting():
    before = set(threading.enumerate())
    with replay.Server([prioritised()]) as server:
        client = server.client()
        client.expect_items("t", {"x": np.int32(0)})
        assert not client.dataset("t", 4).ready(0.3)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_an_absent_server_times_out_with_its_address():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(RunError, match=address):
            replay.Client(address, timeout=1).tables()


def test_reverb_beside_the_wrong_tensorflow_is_a_readable_error(monkeypatch):
    monkeypatch.setattr(loading, "installed_version", {"dm-reverb": "0.14.0", "tensorflow": "2.19.0"}.get)
    with pytest.raises(UsageError, match=r"only beside TensorFlow 2\.15, but 2\.19\.0"):
        loading.check_versions()


def test_servers_one_after_another_leak_no_descriptors():
    counts = []
    for _ in range(4):
        with replay.Server([prioritised()]) as server:
            server.client().tables()
        counts.append(psutil.Process().num_fds())
    wait_until(lambda: psutil.Process().num_fds() - counts[0] < 10)  # gRPC closes them in the background.


def test_a_stop_request_cannot_break_into_a_priority_update():
    with replay.Server([prioritised()]) as server:
        own, calls = server.client(), []
        own.mutate_priorities = lambda table, updates: calls.append(time.sleep(0.1))
        own.on_wait = pytest.fail
        for _ in range(2):
            own.update_priorities("t", np.uint64([1]), [1.0])
        assert calls  # The second update waited for the first, without calling `on_wait`.


def test_a_table_with_no_signature_that_plain_reverb_fills_is_read_as_columns():
    with replay.Server([queue("t")]) as server:
        dataset = server.client().dataset("t", 2)
        plain = loading.load_reverb().Client(server.address)
        for number in range(4):
            plain.insert([number, np.float32([number, -number])], {"t": 1.0})
        assert dataset.ready(120)
        first, second = next(dataset), next(dataset)
    # `insert` writes a trajectory of one step.
    assert first.data[0].tolist() == [[0], [1]] and second.data[1].tolist() == [[[2, -2]], [[3, -3]]]
    assert first.info.priority.tolist() == [1, 1]


def test_keras_is_not_left_hidden_from_a_program_that_wants_it():
    loading.load_reverb()
    assert all(module is not None for name, module in sys.modules.items() if name.startswith("keras"))


def test_loading_reverb_leaves_a_programs_garbage_collector_as_it_was():
    frozen = gc.get_freeze_count()
    assert loading.load_reverb.__wrapped__() and gc.isenabled()
    assert bool(gc.get_freeze_count()) == bool(frozen)


@pytest.mark.long
def test_calls_that_wait_for_a_server_which_has_moved_are_ended():
    loading.load_reverb()
    from acmekit.replay.reverb.dead_end import DeadEnd

    def give_up():
        raise TimeoutError

    with socket.socket() as vacated:
        vacated.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{vacated.getsockname()[1]}"
        dead_end = DeadEnd(address)
        client = replay.Client(address, _target=dead_end.target)
        client.on_wait = give_up
        with pytest.raises(TimeoutError):
            client.receive("t")
        client.close()
        assert not client.has_ended()
        dead_end.refuse_calls(client.has_ended)
        wait_until(client.has_ended)
