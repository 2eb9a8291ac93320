"""From a JSON schema to grammar rules.

llguidance has a compiler of its own, but that fixes the order of properties, allows one spelling of a constant, and
refuses a whole schema for one keyword. Here a schema is first expanded into alternatives (alternatives.py), each a
`Shape` with no logic left in it (shapes.py), and then every shape is written as rules (values.py).
"""
