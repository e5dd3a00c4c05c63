"""Records of how memory stands, and their text and HTML. Nothing here reads a GPU."""
