"""Arrays that cross from one library to another."""
