"""Acting, learning, evaluating and saving. Nothing here starts a process or knows an algorithm.

Start with `host_loop.py`, which trains in one process, and `run.py`, which does the bookkeeping for every loop.
"""
