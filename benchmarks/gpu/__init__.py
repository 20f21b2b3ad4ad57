"""Speed on one GPU, with random weights. Nothing is downloaded."""
