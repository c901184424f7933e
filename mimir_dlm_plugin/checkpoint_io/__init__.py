"""Reads the weight files of a checkpoint."""
