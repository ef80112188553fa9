"""Health, metrics, status, explain and doctor."""
