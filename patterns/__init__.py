"""The built-in pattern families, one subpackage each."""
