"""The mathematics that the callbacks share with fl_lightning's methods."""
