"""What the picker costs: CPU as ratios within one run, memory, and pauses."""
