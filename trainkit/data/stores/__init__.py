"""Samples by number, whichever files hold them."""
