"""Text on its way to being spoken."""
