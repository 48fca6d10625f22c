"""Stored sessions, in SQLite."""
