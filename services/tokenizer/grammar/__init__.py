"""Writing grammars in llguidance's Lark dialect: markers, JSON schemas, regexes. Workers compile them."""
