"""Private. Chooses a config for a problem on a target."""
