"""The user's code behind a run: its fingerprint, its files, and the definitions of a training script."""
