"""Seeds, workers, results and safe writes."""
