"""`fl_lightning.guiding` chooses or generates the data of FedEGG's guiding task."""

from fl_lightning.guiding.fonts import rendered_digits
from fl_lightning.guiding.generated import generated_images
from fl_lightning.guiding.public import PublicSet, select
from fl_lightning.guiding.selection import Selection

__all__ = ["PublicSet", "Selection", "generated_images", "rendered_digits", "select"]
