"""Executes queries: deduplicates forward passes, packs batches, caches results and shards documents."""
