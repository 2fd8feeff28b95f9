"""The stage that solves with a matrix that native code assembles, and the factorisation that it keeps."""
