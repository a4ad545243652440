# Settings by environment name or pattern. The first match is used.
Pendulum-v1:
  steps: 10_000
