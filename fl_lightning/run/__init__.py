"""The loop over rounds, with its checkpoints, folder, loggers and callbacks."""
