"""Size limits on users' data. Larger input is rejected before it can fill the memory. The manual states them too."""

MAX_ROW_CHARACTERS = 32_000_000  # room for images in base64
MAX_NESTING = 32
MAX_IMAGE_PIXELS = 80_000_000
MAX_VIDEO_FRAMES = 500_000  # in a file or a list, before sampling
MAX_VIDEO_PIXELS = 1_000_000_000  # over the sampled frames
MAX_DOWNLOAD_BYTES = 1_000_000_000
