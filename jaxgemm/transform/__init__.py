"""Private. Functions of whole programs."""
