"""Arguments in, results out. No audit logic lives here."""
