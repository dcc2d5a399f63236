"""A study's grid, the jobs that it needs, and where each of them stands in the store."""
