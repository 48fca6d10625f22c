"""Reports prompts as OpenTelemetry spans. Nothing here is imported unless somebody collects spans."""
