"""Settings as text: in YAML, TOML and JSON files, and in the values of flags."""
