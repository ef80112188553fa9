"""Configuration, plugins, scheduling, admission and the router. No I/O, no clock."""
