"""The stage that solves with a large matrix, and the factorisation that it keeps."""
