"""Uno, through its makers' package unopy."""
