"""A model of vLLM, with the simulator and the demo pods that run it."""
