"""Look at what the indexer picks, change it, and train it."""
