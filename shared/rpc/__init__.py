"""Servers, channels, health and authentication."""
