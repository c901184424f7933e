"""Files, hashes, devices, processes and progress bars."""
