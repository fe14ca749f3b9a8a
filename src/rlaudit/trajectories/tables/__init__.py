"""From the columns of a CSV or Parquet table to episodes."""
