"""Conversations: how they are split, tokenised and packed into windows."""
