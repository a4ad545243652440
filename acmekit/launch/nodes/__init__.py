"""The processes of a distributed run, called nodes: replay, a learner, actors and an evaluator.

Each module here is the work of one kind of node, and `process` is what surrounds that work under a supervisor.
"""
