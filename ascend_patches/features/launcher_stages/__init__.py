"""Pipeline stages under `external_launcher`, each of which samples for itself."""
