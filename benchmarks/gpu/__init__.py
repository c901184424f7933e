"""The GPU tests, and the speed of models with random weights and the dimensions of real ones. It needs no network."""
