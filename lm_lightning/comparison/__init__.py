"""The `compare` command: it trains configs on equal terms, ranks them and writes reports. Start at session.py."""
