"""How `fit`, `add-class` and recalibration do on folders as people really have them."""
