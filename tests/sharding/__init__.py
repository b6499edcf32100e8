"""Matmuls over several devices and processes."""
