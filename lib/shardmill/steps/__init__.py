"""Row steps: what a job does to its rows between reading and encoding them."""
