"""What the analyzer shares with the instrumentation. It is not for users, and may change."""
