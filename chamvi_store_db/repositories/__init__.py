"""What each repository does, written once: check the input, decide, and turn rows into records.

A backend subclasses these and fills in the abstract methods, which only store and lock.
"""
