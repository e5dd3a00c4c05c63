"""The public functions that make arrays, and views of other libraries' arrays."""
