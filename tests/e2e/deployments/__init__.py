"""Real engines in the deployments that people run."""
