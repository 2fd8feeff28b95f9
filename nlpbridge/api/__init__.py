"""What users call: `Problem`, `Result`, `Layer` and `minimize`."""
