"""The schema model, its files, and the features that it lays out."""
