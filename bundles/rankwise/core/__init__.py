"""What serves any supervised MONAI bundle. It knows nothing of segmentation, plans or the config parser."""
