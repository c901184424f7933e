"""MIMIR's file formats: configs, data sets and result files."""
