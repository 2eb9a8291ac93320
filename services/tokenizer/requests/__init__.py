"""A request's path through the front door, whichever protocol brought it."""
