"""The largest inputs that are accepted. Each is well above real use, and stops a wrong header from filling memory."""

MOST_VALUES = 2**31  # voxels times channels of one case, as stored and after resampling
MOST_CLASSES = 254  # labels are bytes, and 255 marks ignored voxels
MOST_CASES = 200_000
MOST_JSON_DEPTH = 100
MOST_ZIP_ENTRIES = 10_000
MOST_ZIP_GROWTH = 20  # unpacked size over packed size; weights hardly shrink
SMALL_ZIP_BYTES = 2**26  # what any zip may unpack to
