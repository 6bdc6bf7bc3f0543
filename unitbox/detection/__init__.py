"""Frames to faces: the detector, its pipeline and that pipeline's stages, and what a model says of itself."""
