"""A client's predictor on disk, and prediction with it."""
