"""Converts records to the token sequences that the model was trained on."""
