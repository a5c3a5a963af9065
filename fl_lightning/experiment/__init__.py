"""From flags, YAML and presets to a run: what recipes and `fl-lightning train` are made of."""
