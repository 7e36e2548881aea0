"""The built-in tasks. `import toolgym` registers them."""
