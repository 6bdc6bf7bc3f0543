"""A static page on which a person corrects a job's faces. It opens from disk, with no server and no network."""

from unitbox.review.writer import ReviewWriter

__all__ = ["ReviewWriter"]
