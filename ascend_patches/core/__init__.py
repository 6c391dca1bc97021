"""The registry, the gates and the settings: what is decided before anything is patched."""
