"""Acting, learning, evaluating and saving. Nothing here starts a process, opens a socket or knows an algorithm.

Start with `loop.py`: it is the one training loop, under every launcher.
"""
