"""A site's own side: its data set, its metrics and its privacy budget."""
