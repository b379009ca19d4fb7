"""Networks for 32 px images, which timm does not have."""
