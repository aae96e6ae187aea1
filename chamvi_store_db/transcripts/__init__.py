"""Writing only what is new in a transcript."""
