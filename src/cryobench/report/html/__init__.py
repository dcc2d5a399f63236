"""The report's page, figures and pictures."""
