"""Deciding where each module lives and what that costs. Nothing here moves a tensor."""
