"""Model families, one file each, and the specification that they produce."""
