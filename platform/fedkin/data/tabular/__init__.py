"""Tables: their cells, the kinds of their columns, and their preprocessing."""
