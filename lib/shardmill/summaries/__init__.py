"""Statistics of an input: a survey whose tasks give small summaries that merge."""
