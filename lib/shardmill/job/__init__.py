"""A job: its options, its stages, and the engines that schedule them."""
