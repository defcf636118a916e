"""The `compare` command: it trains arms on equal terms, ranks them and writes reports. Start at session.py."""
