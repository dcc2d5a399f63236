"""The report's numbers: ranks, comparisons and intervals."""
