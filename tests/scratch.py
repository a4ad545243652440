"""An agent that uses Acme's contracts and nothing else of acmekit but its adder: tabular Q-learning on `Match`."""

import acme
import numpy as np

from acmekit import replay
from acmekit.adders import NStepAdder


class TableActor(acme.Actor):
    def __init__(self, epsilon, source, adder, seed):
        self.epsilon, self.source, self.adder, self.random = epsilon, source, adder, np.random.default_rng(seed)
        self.q = source.get_variables(["policy"])[0]["q"]

    def select_action(self, observation):
        return np.int32(
            self.random.integers(4) if self.random.random() < self.epsilon else self.q[observation].argmax()
        )

    def observe_first(self, timestep):
        if self.adder:
            self.adder.add_first(timestep)

    def observe(self, action, next_timestep):
        if self.adder:
            self.adder.add(action, next_timestep)

    def update(self, wait=False):
        self.q = self.source.get_variables(["policy"])[0]["q"]


class TableLearner(acme.Learner):
    def __init__(self, dataset):
        self.dataset, self.q, self.steps = dataset, np.zeros((4, 4), np.float32), 0

    def step(self):
        items, self.steps = next(self.dataset).data, self.steps + 1
        chosen = items.observation, items.action
        self.q[chosen] += (items.reward - self.q[chosen]) / (1 + self.steps) ** 0.5

    def get_variables(self, names):
        return [{"q": self.q.copy()}]

    def save(self):
        return {"q": self.q.copy(), "steps": self.steps}

    def restore(self, state):
        self.q, self.steps = np.array(state["q"]), state["steps"]


class TableBuilder:
    actor_class, learner_class = TableActor, TableLearner

    def signature(self, spec):
        return NStepAdder.signature(spec)

    def table(self, name, spec, ratio=4.0, min_size=20):
        limiter = replay.rate_limiters.SampleToInsertRatio(ratio, min_size, 50.0)
        selectors = replay.selectors.Uniform(), replay.selectors.Fifo()
        return replay.Table(name, *selectors, 1000, limiter, signature=self.signature(spec))

    def make_replay_tables(self, environment_spec):
        return [self.table("t", environment_spec)]

    def make_adder(self, replay_client):
        return NStepAdder(replay_client, table="t")

    def make_dataset_iterator(self, replay_client):
        return replay_client.dataset("t", 16)

    def make_policy(self, networks, environment_spec, evaluation=False):
        return 0.0 if evaluation else 0.8

    def make_actor(self, random_key, policy, environment_spec, variable_source=None, adder=None):
        return self.actor_class(policy, variable_source, adder, np.asarray(random_key))

    def make_learner(
        self, random_key, networks, dataset, logger_fn, environment_spec, replay_client=None, counter=None
    ):
        return self.learner_class(dataset)
