"""Programs that each rank runs. Starting ranks is slow, so each makes many checks."""
