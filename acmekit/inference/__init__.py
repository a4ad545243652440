"""Using a trained policy, with no environment, learner or replay behind it."""
