"""Errors, file writing, console output, thread pools and input limits."""
