"""`python -m expertd.experts` serves one shard of a transformers checkpoint to a pool."""
