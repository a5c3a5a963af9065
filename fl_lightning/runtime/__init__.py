"""Where clients run: processes, their launch, hardware and signals."""
