# Settings by environment name or pattern. The first match is used.
Acrobot-v1:
  steps: 100_000
