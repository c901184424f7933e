"""The interfaces between attacks, adapters and the engine. No module in this package imports torch."""
