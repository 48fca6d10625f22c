"""What a prompt is given: its model, system prompt, tools, approvals, commands and schema."""
