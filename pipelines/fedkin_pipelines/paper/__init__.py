"""What goes into a paper: one table of methods against settings, and figure files."""
