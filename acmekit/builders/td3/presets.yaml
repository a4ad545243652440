# Settings by environment name or pattern. The first match is used.
Pendulum-v1: &pendulum
  steps: 15_000
  eval_every: 1_500
  eval_episodes: 5
gymnax/Pendulum-v1: *pendulum

# Gymnasium's MuJoCo tasks, with the authors' returns and raw observations, and the sizes and steps of SAC's preset.
HalfCheetah-v*: &mujoco
  steps: 100_000
  num_envs: 4
  eval_episodes: 4
  hidden_sizes: [256, 256]
  batch_size: 256
  samples_per_insert: 256
  min_replay_size: 10_000
  n_step: 1
  normalise_observations: false
Hopper-v*: *mujoco
Walker2d-v*: *mujoco
Ant-v*: *mujoco
Humanoid*-v*: *mujoco
Swimmer-v*: *mujoco
Reacher-v*: *mujoco
Pusher-v*: *mujoco
InvertedPendulum-v*: *mujoco
InvertedDoublePendulum-v*: *mujoco
dmc/*: *mujoco
