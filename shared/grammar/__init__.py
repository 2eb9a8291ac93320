"""Runs llguidance in processes of their own, because nothing else bounds its time and memory.

llguidance counts fuel, but not everywhere. `multipleOf: 99999989` compiles for minutes and takes gigabytes. An array
of a million constants compiles at once, and the mask that reaches it takes as long. A thread cannot be stopped, so
both compiling and masks happen in a *matcher process*: one grammar's, under limits that the kernel enforces.

A worker starts one *fork server*, which loads the tokenizer once and forks a matcher process for each grammar.
"""
