"""Drafters propose tokens, and the planner picks those that are worth verifying."""
