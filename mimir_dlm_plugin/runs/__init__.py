"""Runs an audit, from its settings to its output directory."""
