"""Report output: tables, charts and the HTML page."""
