"""The rule: a program that works without `bridges.install()` works with it."""
