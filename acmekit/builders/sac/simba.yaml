# Settings by environment name or pattern. The first match is used, and SAC's presets come after these.

# The authors use two critics only where episodes can terminate, and make two updates for each decision.
dmc/*:
  env_arg: {action_repeat: 2}
  steps: 50_000
  num_envs: 4
  eval_every: 5_000
  eval_episodes: 4
  twin_critics: false
  batch_size: 256
  samples_per_insert: 512
  learning_rate_decay_updates: 105_000
