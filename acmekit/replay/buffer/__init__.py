"""`ReplayBuffer`: replay without an agent, with its writers and its saved form."""
