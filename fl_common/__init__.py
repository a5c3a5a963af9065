"""What fl_lightning and fl_callbacks both stand on. Nothing here is public."""
