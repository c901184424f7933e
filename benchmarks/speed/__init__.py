"""Speed compared with baselines. Run it on an idle machine: `python -m benchmarks.speed`."""
