"""A feature is what a command does. None imports another."""
