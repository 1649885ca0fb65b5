"""Products with another step joined to them."""
