"""The training loop, with an experience that follows a script."""

from acmekit.training import loop
from acmekit.training.pacing import State


class Scripted:
    """Stands for both the experience and the learner, and notes what it is asked to do."""

    def __init__(self, *states):
        self._states = iter(states)
        self.calls = []

    def state(self):
        return next(self._states)

    def act(self):
        self.calls.append("act")

    def step(self):
        self.calls.append("step")

    def note_update(self):
        self.calls.append("note_update")

    def hook(self):
        self.calls.append("hook")


def test_the_hooks_run_before_the_first_update_and_after_the_last_step():
    script = Scripted(State(is_update_due=True, has_data=True), State(), State(has_all_steps=True))
    loop.train(script, script, [script.hook])
    assert script.calls == ["hook", "step", "note_update", "hook", "act", "hook"]
