"""How each model family writes its thinking and its tool calls: a parser and a grammar for each, behind `OutputFormat`.

base.py has the interface, registry.py picks a format for a template, and turn.py is what one prompt expects of its
output. parser.py runs a format over a stream. Each family has a file named after it.
"""
