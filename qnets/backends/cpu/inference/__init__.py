"""Running a frozen graph on the CPU, without torch."""
