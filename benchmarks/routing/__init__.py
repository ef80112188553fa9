"""The default policy against published ones, on simulated engines: `python -m benchmarks.routing`."""
