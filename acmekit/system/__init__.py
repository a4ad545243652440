"""Threads, signals, processes and file descriptors. Nothing here knows about reinforcement learning."""
