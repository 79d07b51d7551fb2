"""What a trainer reads, whatever its framework."""
