"""What acmekit finds by looking through an environment and its wrappers."""
