"""Private. Turns a problem and a config into kernel launches, one module a family."""
