"""Choosing M: one ladder from cheap to dear, which is climbed where a forecast says that pays."""
