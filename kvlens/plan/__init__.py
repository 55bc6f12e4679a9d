"""Will it fit? Arithmetic on a config: no weights are read."""
