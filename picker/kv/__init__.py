"""Engine events, block keys, and the index of which pod holds which blocks."""
