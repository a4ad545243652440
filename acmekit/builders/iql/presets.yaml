# Settings by environment name or pattern. The first match is used.

# Noise in the values is exponentiated in the policy's weights, so a run ends at a low learning rate.

# Gymnasium's MuJoCo tasks, tuned on a few thousand expert steps of Hopper among many more random ones. With the authors'
# expectile of 0.7 and β of 3, or with longer runs, the policy there falls at the start.
HalfCheetah-v*: &mujoco
  updates: 10_000
  learning_rate_decay_updates: 10_000
  expectile: 0.95
  inverse_temperature: 1
Hopper-v*: *mujoco
Walker2d-v*: *mujoco
Ant-v*: *mujoco
Humanoid*-v*: *mujoco

"*":
  updates: 10_000
  learning_rate_decay_updates: 10_000
