"""The blocks that models are composed of.

Each is a frozen description, which needs no torch and enters the page keys, and which can load itself to be run.
"""
