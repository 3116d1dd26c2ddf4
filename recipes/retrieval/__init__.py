"""Two towers that find the items that a user will choose next."""
