"""What the learner's process counts, times and logs."""
