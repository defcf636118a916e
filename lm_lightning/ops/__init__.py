"""Pure tensor functions: the fast paths behind the models."""
