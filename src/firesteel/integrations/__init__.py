"""Engines and operators inside other frameworks. Each module imports only its own."""
