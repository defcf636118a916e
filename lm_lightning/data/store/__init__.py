"""Token shards on disk, and the cache folder that holds them."""
