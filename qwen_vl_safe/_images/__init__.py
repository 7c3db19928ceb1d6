"""Still images: decode, salvage, orient, convert to RGB and resize."""
