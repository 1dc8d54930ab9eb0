"""The benchmarks that regret is measured against, and their linear programs."""
