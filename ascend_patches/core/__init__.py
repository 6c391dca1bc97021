"""The patch layer: registry, gates, binding, settings and live state. It knows no feature."""
