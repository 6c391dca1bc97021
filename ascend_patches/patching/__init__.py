"""Import hooks, rebinding, undo, and the record of what happened."""
