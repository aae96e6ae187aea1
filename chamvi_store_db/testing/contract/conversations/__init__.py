"""The cases about `conversations`."""
