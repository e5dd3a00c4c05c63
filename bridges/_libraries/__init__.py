"""One module for each library that draws on a pool. They never import each other."""
