"""The one solver of linear programs, for the benchmarks and for policies that plan."""
