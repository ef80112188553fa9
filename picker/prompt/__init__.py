"""From a request body to its tokens and cache identity."""
