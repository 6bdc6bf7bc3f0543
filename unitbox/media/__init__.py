"""Files to frames and back: source discovery, images, video and atomic writing."""
