"""Running statements: the checkout, the connection, and what becomes of the driver's errors."""
