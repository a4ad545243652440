# Settings by environment name or pattern. The first match is used.
CartPole-v1:
  steps: 50_000
  num_envs: 8
  learning_rate_decay_updates: 25_000

Acrobot-v1:
  steps: 80_000
  num_envs: 8
  learning_rate_decay_updates: 40_000
