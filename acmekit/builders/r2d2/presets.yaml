# Settings by environment name or pattern. The first match is used.
acmekit/StatelessCartPole-v0:
  steps: 300_000
  num_envs: 16
  eval_every: 20_000
  discount: 0.995
  max_replay_size: 40_000
  learning_rate_decay_updates: 9_000
  epsilon_decay_steps: 10_000

# Lengths 12 to 25. A sequence holds a whole episode, and the steps are bsuite's 10,000 episodes of the longest.
bsuite/memory_len/1[0-4]:
  steps: 260_000
  eval_every: 13_000
  eval_episodes: 32
  burn_in_length: 0
  trace_length: 26
  sequence_period: 26
  epsilon_decay_steps: 10_000

bsuite/memory_len/*:
  steps: 30_000
  eval_every: 3_000
  eval_episodes: 32
  epsilon_decay_steps: 10_000

# The paper's sequences and network, with a smaller batch and table. Run for minutes only, so untested as a way to a score.
ALE/*:
  steps: 50_000_000
  eval_every: 1_000_000
  eval_max_steps: 27_000
  normalise_observations: false
  compress_replay: true
  hidden_sizes: [512]
  lstm_size: 512
  burn_in_length: 40
  trace_length: 80
  batch_size: 16
  num_sgd_steps_per_step: 1
  samples_per_insert: 4
  min_replay_size: 1_000
  max_replay_size: 25_000
  discount: 0.997
  learning_rate: 1e-4
  max_gradient_norm: 40
  target_update_period: 2_500
  epsilon_decay_steps: 0
