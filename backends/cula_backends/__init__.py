"""The backends that ship with cula-core. They use nothing but its public plugin API."""
