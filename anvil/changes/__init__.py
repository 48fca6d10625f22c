"""What changed in a folder: the store of changes, snapshots and copies, merging, and applying a change."""
