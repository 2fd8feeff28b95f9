"""Checks, explanations and pictures, in the user's own names. Problem and Result call these."""
