"""Native drivers for the operations that hold a function, such as `scan` and `root`."""
