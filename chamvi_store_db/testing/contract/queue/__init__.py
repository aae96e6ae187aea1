"""The cases about `queue`."""
