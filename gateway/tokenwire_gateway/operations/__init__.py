"""What operators look at: health, status and metrics."""
