"""Hosting must replace this module, because it passes no results to plot."""


def save_roc_curves(results, save_folder):
    raise AssertionError("The checkout's save_roc_curves was called in a hosted run.")
