"""What our sources declare of other makers' interfaces, as assertions about their real headers.

`in_c` and `in_python` find the declarations. A constant, struct or function with a maker's name is
checked with no more ado. `names` translates the others, and lists the numbers that are our own.
"""
