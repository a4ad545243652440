"""A run as several processes, called nodes: replay, a learner, actors and an evaluator.

Experience travels through the builder's tables. Everything else travels as `messages` over the `control` plane.
"""
