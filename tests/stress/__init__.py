"""The stress command: see docs/testing.md."""
