"""Plain data: what goes into the store and comes out of it."""
