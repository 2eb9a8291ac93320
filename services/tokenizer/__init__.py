"""The front door: validates, templates, tokenizes, routes and detokenizes."""
