"""Products for each head, as in MLA's W_UK and W_UV."""
