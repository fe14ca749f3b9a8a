"""Training a policy that leaks less."""
