"""How long each stage of a stop may take, in seconds. Each stage leaves room for the one before it."""

REPEATED_SIGNAL = 0.5
"""Signals that follow each other within this time count as one: `make` and `timeout` pass on their group's signal."""
SNAPSHOT_LOCK = 3.0
"""After this, a save goes without its replay snapshot, unless the holder of the lock is writing one."""
SILENT_SNAPSHOT = 10.0
"""A process that writes a snapshot shows that it is alive. After this long without a sign, nobody waits for it."""
BLOCKED_CALL = 5.0
"""After this, the watchdog breaks into a call that ignores a request to stop."""
UNWINDING = BLOCKED_CALL + 5.0
"""After this, a further signal breaks into a node that is already saving and leaving."""
NODE = UNWINDING + 1.0
"""After this, the supervisor gives up on a node. The time that a replay snapshot takes does not count."""
AFTER_THE_LEARNER = 2.0
"""Once the learner has gone, the other nodes get this long before they are killed."""
SELF_DESTRUCT = NODE + AFTER_THE_LEARNER
"""After this, a node that was asked to stop ends itself, in case nobody is left to kill it."""
LEARNER_LOCK = SELF_DESTRUCT + 7.0
"""A resumed run waits this long for the learner of a killed launcher to leave."""
