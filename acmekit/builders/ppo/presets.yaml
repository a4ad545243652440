# Settings by environment name or pattern. The first match is used.
CartPole-v1:
  steps: 100_000
