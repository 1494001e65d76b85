"""The voices that callers have made."""
