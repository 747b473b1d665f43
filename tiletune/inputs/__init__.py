"""The files in which users hold their shapes. `reading.read_problems` is the way in."""
