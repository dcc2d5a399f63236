"""The report: tables, leaderboards and pictures."""
