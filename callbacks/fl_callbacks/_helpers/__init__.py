"""Private helpers of the callbacks and of fl_lightning. Any release may change them."""
