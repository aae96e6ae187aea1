"""Records as checked rows, and back. A row maps column names to values, with JSON as text.

Both backends store these same rows, which is why they agree and why neither aliases its caller.
"""
