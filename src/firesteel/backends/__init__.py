"""Plans to machine code."""
