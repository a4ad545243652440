"""Replay, learner, actor and evaluator. They talk only through Reverb; a launcher starts, watches and stops them."""
