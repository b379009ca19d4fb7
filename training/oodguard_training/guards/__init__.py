"""Guards in torch: modules from images to class logits and an OOD score."""
