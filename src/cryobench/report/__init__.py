"""The report: an analysis of the results, and then its tables, figures and page."""
