"""Where text comes from: local files or a dataset on the Hugging Face Hub."""
