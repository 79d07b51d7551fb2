"""What is in an input: its first records, its faults, its statistics, and the page that shows them."""
