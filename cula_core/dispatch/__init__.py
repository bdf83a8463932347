"""From an op's call to a backend: registry, policy, resolver and decisions."""
