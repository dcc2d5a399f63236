"""Colours, pictures and tables, for the report and for maps alike."""
