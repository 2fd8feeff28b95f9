"""Following a solve: its history, clocks, threads and exceptions."""
