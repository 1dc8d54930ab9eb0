"""Reading CSV, JSON Lines and Parquet, and turning their columns into features."""
