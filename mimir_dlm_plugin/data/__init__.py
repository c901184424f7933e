"""Reads the texts to audit from files, data sets and in-memory objects."""
