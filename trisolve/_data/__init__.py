"""Arrays, formats, options and triangles, and the validation of what users pass."""
