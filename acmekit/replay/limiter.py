from acmekit.replay.spec.limiter import RateLimiter  # noqa: F401
