"""Searches DQN's settings on CartPole with Optuna (pip install optuna), and prunes the trials that fall behind."""

import argparse
import tempfile

import optuna

import acmekit


def objective(trial: optuna.Trial, steps: int) -> float:
    eval_every = steps // 5

    def prune(state: acmekit.RunState) -> bool:
        if state.evaluation is None:
            return False
        # Trials are compared at equal numbers, and a batch of environments can pass a step by a few.
        trial.report(state.evaluation["return_mean"], state.step // eval_every)
        return trial.should_prune()

    experiment = acmekit.Experiment.from_preset(
        "dqn",
        "CartPole-v1",
        steps=steps,
        seed=trial.number,
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        n_step=trial.suggest_int("n_step", 1, 5),
    )
    with tempfile.TemporaryDirectory() as out:
        result = acmekit.run(experiment, out, callbacks=[prune], eval_every=eval_every, progress=False)
    if result.stopped_early:
        raise optuna.TrialPruned
    return result.eval_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15_000)
    parser.add_argument("--trials", type=int, default=12)
    arguments = parser.parse_args()

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(lambda trial: objective(trial, arguments.steps), arguments.trials)
    pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"best return {study.best_value:.1f}, with {study.best_params}; {pruned} trials were pruned")


if __name__ == "__main__":
    main()
