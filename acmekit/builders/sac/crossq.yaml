# Settings by environment name or pattern. The first match is used, and SAC's presets come after these.

# Gymnasium's MuJoCo tasks. With less entropy, Hopper can stay stuck.
HalfCheetah-v*: &mujoco
  steps: 100_000
  num_envs: 4
  eval_episodes: 4
  num_sgd_steps_per_step: 12
  initial_temperature: 0.1
  target_entropy_per_action: -0.5
  min_replay_size: 2_000
  learning_rate_decay_updates: 105_000
Hopper-v*: *mujoco
Walker2d-v*: *mujoco
Ant-v*: *mujoco
Humanoid*-v*: *mujoco
Swimmer-v*: *mujoco
Reacher-v*: *mujoco
Pusher-v*: *mujoco
InvertedPendulum-v[0-4]: *mujoco
InvertedDoublePendulum-v*: *mujoco

# No episode terminates, so a single critic's optimism does no harm, and it pays for more updates.
dmc/*:
  env_arg: {action_repeat: 2}
  steps: 50_000
  num_envs: 4
  eval_every: 5_000
  eval_episodes: 4
  twin_critics: false
  num_sgd_steps_per_step: 12
  samples_per_insert: 192
  discount: 0.98
  learning_rate_decay_updates: 85_000
  initial_temperature: 0.1
  target_entropy_per_action: -0.5
