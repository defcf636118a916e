"""Running text: what is held out, how the rest is tokenised into shards, and the order of its windows."""
