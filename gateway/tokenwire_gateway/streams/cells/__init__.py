"""All that knows that a pool may have several cells, each a Redis with its workers."""
