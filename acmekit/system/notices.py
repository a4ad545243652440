from acmekit.system.logs import fresh_notices, warn_once  # noqa: F401
