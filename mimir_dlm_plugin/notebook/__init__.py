"""The objects that the Python API returns: the classes of `results`, with data frames, figures and HTML."""
