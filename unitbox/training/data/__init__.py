"""Sampling, augmentation, caching and batching of training images."""
