"""Machine code without a C compiler, through llvmlite."""
