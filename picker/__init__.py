"""A KV-cache-aware endpoint picker for vLLM. The public Python surface is `picker.api`."""
