"""What is applied to any model from outside: compilation, LoRA, scoring, loading weights, and counting."""
