"""The memory engine behind a ZeroMQ socket, for actors and learners in other processes and on other hosts.

A `client` sends requests over a `link`, and the `server` answers each exactly once. A request that must wait, for a
rate limiter or for a message, is answered when it can be, so nobody polls. `wire` is the format of a message, and
`batches` that of the items in one.
"""
