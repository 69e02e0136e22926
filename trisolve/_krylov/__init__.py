"""cg, gmres and bicgstab, each written once, and run by either back end."""
