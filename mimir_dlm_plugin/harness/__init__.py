"""Runs MIMIR and SAMA configs, and hosts MIMIR's run.py."""
