"""Subagents: the ``task`` tool, the private copies of worktree lanes, their checks and their landings."""
