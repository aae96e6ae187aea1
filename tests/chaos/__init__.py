"""Workers under faults, and a check of what they were told against what is stored: `make chaos`."""
