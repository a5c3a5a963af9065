"""The inside of the trainer. Nothing here is public, except the views that `fl_lightning.methods` exports."""
