"""The public calls that build a preconditioner from a matrix, and the choice among them."""
