"""Plain data and exceptions that every other layer shares."""
