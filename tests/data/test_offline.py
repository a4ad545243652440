"""Agents that learn from data sets, alone or beside their own experience."""

import dataclasses

import jax
import jax.export
import numpy as np
import pytest
from helpers import MATCH, collect, needs_reverb, parameters_of, read, rows, spec_of, train
from tiny_tasks import CASES, share_of_the_gap

import acmekit
from acmekit import UsageError, builders, replay
from acmekit.builders import BCBuilder, BCConfig, CQLBuilder, CQLConfig, DQNBuilder, DQNConfig, SACBuilder
from acmekit.builders.cql.loss import sample_actions
from acmekit.cli import main
from acmekit.data import Episode, minari_files
from acmekit.envs import adapt
from acmekit.learners import Batch
from acmekit.losses import cql
from acmekit.networks import TanhGaussian
from acmekit.testing import Corridor, Match, Reach, check_builder
from acmekit.types import stack

KEY = jax.random.PRNGKey(0)
SMALL = {"hidden_sizes": (32,), "batch_size": 32, "learning_rate": 5e-3}
EXPERTS = {Match: lambda symbol: symbol, Reach: lambda goal: 3 + 2 * goal, Corridor: lambda seen: seen[0] % 2}


def scripted(path, task, expert, other=0, other_policy=None):
    """Writes episodes of the best policy, and then of another, which by default is random."""
    environment = adapt(task, seed=0)
    task.action_space.seed(0)
    policies = [EXPERTS[type(task)]] * expert + [other_policy or (lambda _: task.action_space.sample())] * other
    with minari_files.episode_writer(path, environment.spaces, {}) as add:
        for policy in policies:
            steps, actions = [environment.reset()], []
            while not steps[-1].last():
                actions.append(environment.spaces.action.encode(policy(steps[-1].observation)))
                steps.append(environment.step(actions[-1]))
            outcomes = stack([(step.reward, step.discount) for step in steps[1:]])
            add(Episode(stack([step.observation for step in steps]), stack(actions), *outcomes))
    return str(path)


@pytest.mark.parametrize("engine", ["memory", pytest.param("reverb", marks=[needs_reverb, pytest.mark.long])])
def test_bc_trains_resumes_evaluates_and_exports_without_a_step_of_its_own(engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scripted(tmp_path / "set", Match(), 20)
    flags = ["--hidden-sizes", "32", "--batch-size", "32", "--learning-rate", "5e-3", "--replay", engine]
    flags += ["--dataset", "set", "--updates", "55", "--eval-every", "20", "--out", "run"]
    assert main(["train", "bc", MATCH, *flags]) == 0
    summary = read("run", "summary")
    assert (summary["actor_steps"], summary["learner_steps"], summary["eval_return"]) == (0, 55, Match.best)

    monkeypatch.chdir("run")
    assert main(["resume", "."]) == 0 and "already finished, at update 55" in capsys.readouterr().err
    assert main(["resume", ".", "--updates", "85"]) == 0
    assert [int(row["learner_steps"]) for row in rows(".", "evaluator")] == [20, 40, 55, 65, 85]
    assert main(["eval", "."]) == main(["status", "."]) == 0
    printed = capsys.readouterr().out
    assert "5.00 ± 0.00 over 10 episodes, with the weights of update 85" in printed and "85 of 85 updates" in printed
    exported = jax.export.deserialize(bytearray(acmekit.export_policy(".")))
    no_state = np.zeros(exported.in_avals[-1].shape, np.float32)
    assert [int(exported.call(np.int32(symbol), np.float32(0), no_state)[0]) for symbol in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bc", MATCH], "has no data to learn from"),
        (["bc", MATCH, "--dataset", "set", "--steps", "10"], "Give --updates in place of --steps"),
        (["dqn", MATCH, "--updates", "10"], "--updates is for offline agents"),
        (["cql", MATCH, "--dataset", "set", "--launcher", "processes"], "no actors to put in other processes"),
        (["cql", "CartPole-v1", "--dataset", "set"], "made for other spaces"),
        (["r2d2", MATCH, "--dataset", "missing"], "it does not exist"),
    ],
)
def test_a_request_that_cannot_work_is_refused_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scripted(tmp_path / "set", Match(), 1)
    assert main(["train", *arguments, "--replay", "memory", "--out", "run"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "task", [pytest.param(Match, marks=pytest.mark.stack), pytest.param(Reach, marks=pytest.mark.long)]
)
def test_cql_finds_the_best_actions_where_bc_copies_the_commonest(task, tmp_path):
    poor = {Match: lambda symbol: (symbol + 1) % 4, Reach: None}[task]
    data = scripted(tmp_path / "set", task(), 30, 60, poor)
    agents = {
        "bc": BCBuilder(BCConfig(**SMALL, dataset=data)),
        "cql": CQLBuilder(CQLConfig(**SMALL, dataset=data, discount=0.5, conservative_weight=0.3)),
    }
    shares = {}
    for name, builder in agents.items():
        result = train(acmekit.Experiment(builder, task, updates=1000), tmp_path / name, eval_episodes=40)
        shares[name] = share_of_the_gap(result.eval_return, task)
    assert shares["bc"] < 0.6 < 0.8 < shares["cql"]


@pytest.mark.long
@pytest.mark.parametrize(("agent", "task"), [("BC", Reach), ("CQL", Match), ("CQL", Reach), ("PPO", Reach)])
def test_the_agent_passes_the_check(agent, task, tmp_path):
    data = {} if agent == "PPO" else {"dataset": scripted(tmp_path / "set", task(), 5)}
    lines = []
    check_builder(
        getattr(builders, f"{agent}Builder")(getattr(builders, f"{agent}Config")(**SMALL, **data)),
        task,
        report=lines.append,
    )
    assert lines[-1] == "save and restore round-trip"


def loss_of(builder, task):
    """The networks, weights and some transitions of a builder, and its losses."""
    spec = spec_of(task())
    task.action_space.seed(0)
    networks, parameters = parameters_of(builder, spec)
    items = collect(builder, task(), networks, parameters)
    actions = np.array([task.action_space.sample() for _ in items.action], items.action.dtype)
    return (
        networks,
        parameters,
        Batch(items._replace(action=actions), np.ones(len(actions))),
        builder.make_loss(networks, spec),
    )


def test_bcs_loss_is_the_mean_surprise_at_the_recorded_actions():
    network, parameters, batch, loss = loss_of(BCBuilder(BCConfig(**SMALL)), Match)
    weights = np.exp(network.apply(parameters.online["policy"], batch.data.observation))
    chances = [row[action] / row.sum() for row, action in zip(weights, batch.data.action, strict=True)]
    assert loss(parameters, batch, KEY).loss == pytest.approx(-np.log(chances).mean(), rel=1e-5)


def test_discrete_cqls_loss_is_a_double_q_error_and_the_soft_maximum_less_the_recorded_value():
    config = CQLConfig(**SMALL, conservative_weight=3, discount=0.9)
    networks, parameters, batch, loss = loss_of(CQLBuilder(config), Match)
    expected = []
    for observation, action, reward, discount, reached in zip(*batch.data[:5], strict=True):
        q, q_next = np.array(networks.q.apply(parameters.online["q"], np.array([observation, reached])))
        (target,) = networks.q.apply(parameters.target["q"], np.array([reached]))
        error = abs(reward + 0.9 * discount * target[q_next.argmax()] - q[action])
        expected.append((error**2 / 2 if error < 1 else error - 0.5) + 3 * (np.log(np.exp(q).sum()) - q[action]))
    assert loss(parameters, batch, KEY).loss == pytest.approx(np.mean(expected), rel=1e-5)


def test_the_sampled_penalty_estimates_the_integral_over_all_actions():
    actions, log_density = sample_actions(KEY, TanhGaussian(np.float32([[0.3, -0.2]]), np.zeros((1, 2))), 50_000)
    # The integral of exp(x + 2y) over the square is 2 sinh(1) × sinh(2).
    penalty = cql.sampled_penalty(actions[:, 0] @ np.float32([1, 2]), log_density[:, 0], np.float32(0.5))
    assert penalty == pytest.approx(np.log(2 * np.sinh(1) * np.sinh(2)) - 0.5, abs=0.05)


def test_continuous_cqls_loss_is_sacs_and_each_critics_integral_less_its_recorded_value():
    config = CQLConfig(**SMALL, conservative_weight=3, num_action_samples=100)
    networks, parameters, batch, losses = loss_of(CQLBuilder(config), Reach)
    parameters.online["policy"] = jax.tree.map(np.zeros_like, parameters.online["policy"])  # Wide: few samples do.
    grid, penalties = np.linspace(-1, 1, 401, dtype=np.float32)[:, None], []
    for twin in parameters.online["critic"]:
        for observation, action in zip(batch.data.observation, batch.data.action, strict=True):
            q = networks.critic.apply(twin, np.tile(observation, (402, 1)), np.vstack([grid, (action - 3) / 2]))
            penalties.append(np.log(2 * np.exp(q[:-1]).mean()) - q[-1])
    plain = SACBuilder(dataclasses.replace(config.for_sac(), entropy_coefficient=0)).make_loss(
        networks, spec_of(Reach())
    )["critic"]
    added = jax.jit(lambda key: losses["critic"](parameters, batch, key).loss - plain(parameters, batch, key).loss)
    # The median, as the estimate has a heavy tail.
    assert np.median([added(key) for key in jax.random.split(KEY, 7)]) / 3 == pytest.approx(
        2 * np.mean(penalties), abs=0.05
    )


def test_cloning_pulls_harder_the_closer_the_recorded_actions_lie():
    def pull(spread):
        recorded = np.float32([[0.1 - spread], [0.1 + spread]])
        return jax.grad(lambda mean: cql.cloning_loss(np.ones((2, 1)) * mean, recorded))(0.0)

    # The mean error, 0.1, over the mean squared error, 0.01 + spread².
    assert [pull(0), pull(0.7)] == pytest.approx([-0.1 / 0.01, -0.1 / 0.5], rel=0.02)


def test_demonstrations_take_their_share_of_every_batch(tmp_path):
    config = DQNConfig(dataset=scripted(tmp_path / "set", Match(), 4), dataset_share=0.3, batch_size=10, n_step=1)
    builder, spec = DQNBuilder(config), spec_of(Match())
    client = replay.MemoryClient(builder.make_replay_tables(spec))
    builder.write_fixed_data(client, spec, None)
    assert client.tables()["demonstrations"].size == 20
    demonstrated = next(client.dataset("demonstrations", 1010)).data
    client.add_batch("priority_table", demonstrated._replace(reward=demonstrated.reward - 2))
    element = next(builder.make_dataset_iterator(client))
    assert element.data.reward.reshape(-1, 10).tolist() == [[1] * 3 + [-1] * 7] * config.num_sgd_steps_per_step


class OwnTable(DQNBuilder):
    def make_replay_tables(self, environment_spec, policy=None):
        return super().make_replay_tables(environment_spec, policy)[:1]


class OwnDataset(DQNBuilder):
    def make_dataset_iterator(self, replay_client):
        return replay_client.dataset("priority_table", 64)


@pytest.mark.long
def test_a_subclass_that_would_ignore_the_demonstrations_is_told(tmp_path, capsys):
    config = DQNConfig(dataset=scripted(tmp_path / "set", Match(), 4), min_replay_size=20, num_sgd_steps_per_step=1)
    with pytest.raises(UsageError, match="with_demonstrations"):
        train(acmekit.Experiment(OwnTable(config), Match, 50), tmp_path / "a", replay="memory")
    train(acmekit.Experiment(OwnDataset(config), Match, 50), tmp_path / "b", replay="memory")
    assert "nothing has read table 'demonstrations'" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("name", ["dqn", "r2d2"])
def test_with_demonstrations_an_agent_solves_a_corridor_that_it_would_never_find_the_end_of(name, tmp_path):
    """Random actions get through once in 16,384 episodes, and the run has 285."""
    agent, config, _, _ = CASES[name]
    config = config | {"dataset": scripted(tmp_path / "set", Corridor(14), 2), "discount": 0.9, "epsilon_end": 0.1}
    builder = getattr(builders, f"{agent}Builder")(getattr(builders, f"{agent}Config")(**config))
    assert train(acmekit.Experiment(builder, lambda: Corridor(14), 4000), tmp_path / "run", num_envs=4).eval_return == 1
