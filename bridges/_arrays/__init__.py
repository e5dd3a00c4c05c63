"""Arrays that cross from one library to another, as views or as the arguments of a kernel."""
