"""Results as terminal text, an HTML page, a model card, SARIF and JUnit XML."""
