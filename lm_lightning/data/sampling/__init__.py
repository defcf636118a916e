"""The order of training windows, and the loader that batches them."""
