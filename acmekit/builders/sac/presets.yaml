# Settings by environment name or pattern. The first match is used.
Pendulum-v1:
  steps: 15_000
  eval_every: 1_500
  eval_episodes: 5

InvertedPendulum-v5:
  steps: 20_000
  num_envs: 4
  eval_every: 2_000
  eval_episodes: 4
  learning_rate_decay_updates: 24_000
