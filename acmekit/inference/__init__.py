"""Using a trained policy without a learner or replay: loading, evaluating and exporting it, and collecting data."""
