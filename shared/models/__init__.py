"""The decoder, its families, and weight loading."""
