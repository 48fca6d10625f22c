"""Agent definitions, skills, plugins and project instructions, as found on disk."""
