"""Private. The public operations: validation and documentation."""
