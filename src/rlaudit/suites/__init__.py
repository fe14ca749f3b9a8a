"""Many audits from one audit.toml, with a Bonferroni correction for multiple testing."""
